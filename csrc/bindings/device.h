// The Python bindings of all ops but the optimizer's step, shared by the CPU and CUDA modules.
//
// A Device has a `validator` and a `place`, the kernel classes `Ema` and `Fold`, and:
//   make<Kernel>(arguments...)          constructs one of them;
//   run(kernel, method, arguments...)   calls a method of one;
//   update_lists(pairs, step), advance_ema(progress, clock, skip);
//   batch_norm(call, job), count_rnn(job, faults), add_tokens(lengths, size, total).
#pragma once

#include <pybind11/stl.h>

#include "bindings/jobs.h"

namespace torchfast {

// A table holds raw pointers, so its user must check that the tensors have not moved: see
// ChangeDetector. `taken` and `rest` are the positions of the items that the kernel takes and
// leaves to torch.
template <class Device, class Kernel>
struct Table {
  Device device;
  Kernel kernel;
  std::vector<size_t> taken, rest;
};

// An EMA's table. It keeps a host copy of its segments, so that an optimizer can fuse some of them.
template <class Device>
struct EmaTable : Table<Device, typename Device::Ema> {
  using Kernel = typename Device::Ema;

  std::vector<EmaSegment> segments;
  int averages;
  int64_t moves = 0;

  EmaTable(const Device& device, Selection<EmaSegment> work, int averages)
      : Table<Device, Kernel>{device, device.template make<Kernel>(work.items, averages),
                              std::move(work.taken), std::move(work.rest)},
        segments(std::move(work.items)),
        averages(averages) {}

  void move_source(size_t segment, uintptr_t address) {
    const void* source = reinterpret_cast<const void*>(address);
    segments.at(segment).source = source;
    ++moves;
    this->device.run(this->kernel, &Kernel::move_source, segment, source);
  }
};

// Counts an EMA's update. `counting` is None, or an ops.ema.update.Counting. Setting an attribute
// runs no Python code, so no signal handler comes between this and the kernels.
template <class Device>
void count_update(const Device& device, py::handle counting) {
  if (counting.is_none()) return;
  const py::object counts = counting.attr(TF_NAME("counts"));
  const py::object clock = counting.attr(TF_NAME("clock"));
  if (clock.is_none()) {
    return py::setattr(counts, TF_NAME("host_updates"), counting.attr(TF_NAME("updates")));
  }
  device.advance_ema(
      ema_progress(device.validator, device.place, counts.attr(TF_NAME("progress"))),
      ema_clock(clock),
      optional_float(device.validator, device.place, counting.attr(TF_NAME("skip"))));
}

template <class Device>
void bind_ema(py::module_& module, py::class_<Device>& device_class) {
  using Kernel = typename Device::Ema;
  using EmaTable = torchfast::EmaTable<Device>;
  // With `offloaded`, the caller guarantees that the averages are in pinned host memory.
  device_class.def(
      "ema_table", [](const Device& device, const py::list& tracks, int averages, bool offloaded) {
        const Place place_of_averages = offloaded ? Place{dlpack::kCpu, 0} : device.place;
        Selection<EmaSegment> work(tracks, [&](const py::tuple& track) {
          return ema_segment(device.validator, device.place, place_of_averages, track, averages);
        });
        return EmaTable(device, std::move(work), averages);
      });
  py::class_<EmaTable>(module, "EmaTable", py::module_local())
      .def_readonly("taken", &EmaTable::taken)
      .def_readonly("rest", &EmaTable::rest)
      .def("update",
           [](EmaTable& table, const py::tuple& step, bool in_background, py::handle counting) {
             const Device& device = table.device;
             const EmaStepSource source = ema_step(device.validator, device.place, step);
             count_update(device, counting);
             device.run(table.kernel, &Kernel::update, source, in_background);
           })
      .def("scan",
           [](EmaTable& table, py::handle progress, const py::tuple& clock) {
             const Device& device = table.device;
             device.run(table.kernel, &Kernel::scan,
                        ema_progress(device.validator, device.place, progress), ema_clock(clock));
           })
      .def("move_source", &EmaTable::move_source);

  // Returns the positions of the pairs that it leaves to torch. With `all_or_none`, it updates
  // nothing if there are any.
  device_class.def(
      "update_lists", [](const Device& device, const py::list& averages, const py::list& sources,
                         const py::tuple& step, bool all_or_none) {
        std::vector<size_t> rest;
        auto pairs = ema_pairs(device.validator, device.place, averages, sources, rest);
        if (all_or_none && !rest.empty()) return rest;
        device.update_lists(std::move(pairs), ema_step(device.validator, device.place, step));
        device.validator.bump_versions(averages);
        return rest;
      });
  device_class.def("advance_ema", [](const Device& device, py::handle progress,
                                     const py::tuple& clock, py::handle skip) {
    device.advance_ema(ema_progress(device.validator, device.place, progress), ema_clock(clock),
                       optional_float(device.validator, device.place, skip));
  });
  device_class.def("bump_versions", [](const Device& device, const py::list& tensors) {
    device.validator.bump_versions(tensors);
  });
}

template <class Device>
void bind_fold(py::module_& module, py::class_<Device>& device_class) {
  using Kernel = typename Device::Fold;
  using FoldTable = Table<Device, Kernel>;
  device_class.def("fold_table", [](const Device& device, const py::list& folds) {
    Selection<FoldJob> work(folds, [&](const py::tuple& fold) {
      return fold_job(device.validator, device.place, fold);
    });
    return FoldTable{device, device.template make<Kernel>(std::move(work.items)), work.taken,
                     work.rest};
  });
  py::class_<FoldTable>(module, "FoldTable", py::module_local())
      .def_readonly("rest", &FoldTable::rest)
      .def("check",
           [](FoldTable& table) -> std::optional<std::pair<size_t, int64_t>> {
             const int64_t code = table.device.run(table.kernel, &Kernel::check);
             if (code == kNoFaultCode) return {};
             return std::pair(table.taken.at(code / kNoFoldFault), code % kNoFoldFault);
           })
      .def("apply", [](FoldTable& table) { table.device.run(table.kernel, &Kernel::apply); });
}

// Returns false, having done nothing, if a tensor does not pass validation.
template <class Device>
void bind_batch_norm(py::class_<Device>& device_class) {
  device_class.def("batch_norm", [](const Device& device, int number, const py::tuple& tensors,
                                    const py::tuple& activation, bool uses_batch_statistics,
                                    double momentum, double eps) {
    const auto call = NormCall(number);
    auto job = norm_job(device.validator, device.place, tensors, activation);
    if (!job || (call == NormCall::kBackward ? job->gradient : job->out) == nullptr) return false;
    job->uses_batch_statistics = uses_batch_statistics;
    job->momentum = momentum;
    job->eps = eps;
    device.batch_norm(call, *job);
    return true;
  });
}

// Both methods return false, having done nothing, if a tensor does not pass validation.
template <class Device>
void bind_rnn(py::class_<Device>& device_class) {
  device_class.def(
      "count_rnn", [](const Device& device, const py::tuple& cell, const py::list& operands,
                      const py::list& results, py::handle faults) {
        const auto job = rnn_job(device.validator, device.place, cell, operands, results);
        const auto flags = dense_integers(device.validator, device.place, faults);
        if (!job || !flags || flags->size != 1) return false;
        device.count_rnn(*job, flags->data);
        return true;
      });
  device_class.def("add_tokens", [](const Device& device, py::handle total, py::handle lengths) {
    const auto state = dense_integers(device.validator, device.place, total);
    const auto values = dense_integers(device.validator, device.place, lengths);
    if (!state || !values || state->size != 2) return false;
    device.add_tokens(values->data, values->size, reinterpret_cast<TokenTotal*>(state->data));
    return true;
  });
}

}  // namespace torchfast
