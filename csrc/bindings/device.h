// The Python face of the three ops, the same for every kind of device.
//
// A Device has a `gate` and a `place`, the kernel classes `Ema` and `Fold`, and:
//   make<Kernel>(arguments...)          constructs one of them;
//   run(kernel, method, arguments...)   calls a method of one;
//   count_rnn(job, faults), add_tokens(lengths, size, total).
#pragma once

#include <pybind11/stl.h>

#include "bindings/jobs.h"

namespace torchfast {

// Plans hold raw pointers. Their users see to it that the tensors have not moved: see Watch.
template <class Device, class Kernel>
struct Plan {
  Device device;
  Kernel kernel;
  std::vector<size_t> taken, rest;
};

template <class Device>
void bind_ema(py::module_& module, py::class_<Device>& device_class) {
  using Kernel = typename Device::Ema;
  using EmaPlan = Plan<Device, Kernel>;
  device_class.def("plan_ema", [](const Device& device, const py::list& tracks, int averages) {
    Selection<EmaSegment> work(tracks, [&](const py::tuple& track) {
      return ema_segment(device.gate, device.place, track, averages);
    });
    return EmaPlan{device, device.template make<Kernel>(std::move(work.items), averages),
                   work.taken, work.rest};
  });
  py::class_<EmaPlan>(module, "EmaPlan", py::module_local())
      .def_readonly("rest", &EmaPlan::rest)
      .def("update",
           [](EmaPlan& plan, const std::vector<double>& weights, double noise) {
             plan.device.run(plan.kernel, &Kernel::update, ema_step(weights, noise));
           })
      .def("update_from",
           [](EmaPlan& plan, py::handle tensor) {
             const EmaStep* step = ema_step_in(plan.device.gate, plan.device.place, tensor);
             plan.device.run(plan.kernel, &Kernel::update_from, step);
           })
      .def("sources_are_finite",
           [](EmaPlan& plan) { return plan.device.run(plan.kernel, &Kernel::sources_are_finite); });
}

template <class Device>
void bind_fold(py::module_& module, py::class_<Device>& device_class) {
  using Kernel = typename Device::Fold;
  using FoldPlan = Plan<Device, Kernel>;
  device_class.def("plan_fold", [](const Device& device, const py::list& folds) {
    Selection<FoldJob> work(
        folds, [&](const py::tuple& fold) { return fold_job(device.gate, device.place, fold); });
    return FoldPlan{device, device.template make<Kernel>(std::move(work.items)), work.taken,
                    work.rest};
  });
  py::class_<FoldPlan>(module, "FoldPlan", py::module_local())
      .def_readonly("rest", &FoldPlan::rest)
      .def("check",
           [](FoldPlan& plan) -> std::optional<std::pair<size_t, int64_t>> {
             const int64_t code = plan.device.run(plan.kernel, &Kernel::check);
             if (code == kNoFaultCode) return {};
             return std::pair(plan.taken.at(code / kNoFoldFault), code % kNoFoldFault);
           })
      .def("apply", [](FoldPlan& plan) { plan.device.run(plan.kernel, &Kernel::apply); });
}

// Both methods return false, having done nothing, if a tensor does not pass the gate.
template <class Device>
void bind_rnn(py::class_<Device>& device_class) {
  device_class.def("count_rnn",
                   [](const Device& device, const py::tuple& cell, const py::list& operands,
                      const py::list& results, py::handle faults) {
                     const auto job = rnn_job(device.gate, device.place, cell, operands, results);
                     const auto flags = dense_integers(device.gate, device.place, faults);
                     if (!job || !flags || flags->size != 1) return false;
                     device.count_rnn(*job, flags->data);
                     return true;
                   });
  device_class.def("add_tokens", [](const Device& device, py::handle total, py::handle lengths) {
    const auto state = dense_integers(device.gate, device.place, total);
    const auto values = dense_integers(device.gate, device.place, lengths);
    if (!state || !values || state->size != 2) return false;
    device.add_tokens(values->data, values->size, reinterpret_cast<TokenTotal*>(state->data));
    return true;
  });
}

}  // namespace torchfast
