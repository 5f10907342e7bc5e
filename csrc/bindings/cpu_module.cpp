// torchfast.ops._cpu
#include "bindings/change_detector.h"
#include "bindings/device.h"
#include "bindings/optim.h"
#include "core/isa.h"
#include "core/spans.h"
#include "cpu/batch_norm.h"
#include "cpu/ema.h"
#include "cpu/fold.h"
#include "cpu/optim.h"
#include "cpu/rnn.h"

namespace torchfast {
namespace {

struct CpuDevice {
  using Ema = cpu::Ema;
  using Fold = cpu::Fold;
  using Optim = cpu::Optim;
  using OptimAverages = cpu::OptimAverages;

  Validator validator;
  Place place{dlpack::kCpu, 0};

  template <class Kernel, class... Args>
  Kernel make(Args&&... args) const {
    return Kernel(std::forward<Args>(args)...);
  }

  template <class Kernel, class Method, class... Args>
  auto run(Kernel& kernel, Method method, const Args&... args) const {
    const py::gil_scoped_release release;
    return (kernel.*method)(args...);
  }

  void update_lists(std::vector<EmaSegment> pairs, const EmaStepSource& step) const {
    const py::gil_scoped_release release;
    Ema(std::move(pairs), 1).update(step);
  }

  void advance_ema(EmaProgress* progress, const EmaClock& clock, const float* skip) const {
    clock.advance(*progress, skip);
  }

  void batch_norm(NormCall call, const NormJob& job) const {
    const py::gil_scoped_release release;
    cpu::batch_norm(call, job);
  }

  void count_rnn(const RnnJob& job, int64_t* faults) const {
    const py::gil_scoped_release release;
    cpu::count_rnn(job, faults);
  }

  // This keeps the GIL, because it is brief and two threads may share a meter.
  void add_tokens(const int64_t* lengths, int64_t size, TokenTotal* total) const {
    cpu::add_tokens(lengths, size, total);
  }
};

// Returns true if no two tensors share memory. False is inconclusive: the tensors may be on
// different devices, or one may have no address. ops/memory.py then does the exact search.
bool are_apart(const CpuDevice& device, const py::list& tensors) {
  std::vector<Span> spans;
  spans.reserve(tensors.size());
  for (const py::handle tensor : tensors) {
    const auto view = device.validator.peek(tensor);
    if (!view || view->data == nullptr || view->extent() == 0) return false;
    spans.push_back({uintptr_t(view->data), uintptr_t(view->data) + view->extent(), spans.size()});
  }
  return SortedSpans(std::move(spans)).are_disjoint();
}

// Lets the garbage collector find cycles that pass through a T, which has a method `traverse`.
template <class T>
py::custom_type_setup collectable() {
  return py::custom_type_setup([](PyHeapTypeObject* heap_type) {
    heap_type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    heap_type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      if (!py::detail::is_holder_constructed(self)) return 0;
      return py::cast<const T&>(py::handle(self)).traverse(visit, arg);
    };
  });
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("set_parallel_for",
             [](uintptr_t address) { set_parallel_for(reinterpret_cast<ParallelFor>(address)); });
  module.def("isa", &isa_name);
  module.def("available_isas", &available_isas);
  module.def("set_isa", &set_isa);

  py::class_<ChangeDetector>(module, "ChangeDetector", py::module_local(),
                             collectable<ChangeDetector>())
      .def("add", &ChangeDetector::add)
      .def("check", &ChangeDetector::check);

  py::class_<CpuDevice> device(module, "Device", py::module_local());
  device.def(py::init([](py::handle torch) { return CpuDevice{Validator(torch)}; }));
  device.def("change_detector",
             [](const CpuDevice& self) { return ChangeDetector(self.validator); });
  device.def("are_apart", &are_apart);
  bind_batch_norm(device);
  bind_ema(module, device);
  bind_fold(module, device);
  bind_optim(module, device);
  bind_rnn(device);
}

}  // namespace torchfast
