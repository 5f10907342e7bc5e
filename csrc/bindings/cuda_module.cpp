// torchfast.ops._cuda. It leaves allocation and the device guard to torch, through `host`, which is
// an ops.cuda.Host.
#include "bindings/device.h"
#include "bindings/optim.h"
#include "cuda/batch_norm.h"
#include "cuda/ema.h"
#include "cuda/fold.h"
#include "cuda/optim.h"
#include "cuda/rnn.h"
#include "cuda/runtime.h"

namespace torchfast {
namespace {

struct CudaDevice {
  using Ema = cuda::Ema;
  using Fold = cuda::Fold;
  using Optim = cuda::Optim;
  using OptimAverages = cuda::OptimAverages;

  Validator validator;
  Place place;
  py::object host;

  // Runs `f` with this device current. torch's guard restores the previous device, because it
  // can do so without creating a context there, which cudaSetDevice cannot.
  template <class F>
  auto guarded(F f) const {
    if (cuda::current_device() == place.index) return f();
    struct Guard {
      py::object context;
      ~Guard() {
        try {
          context.attr("__exit__")(py::none(), py::none(), py::none());
        } catch (py::error_already_set& error) {
          error.discard_as_unraisable("restoring the CUDA device");
        }
      }
    };
    const py::object context = host.attr("guard")();
    context.attr("__enter__")();
    const Guard guard{context};
    cuda::set_device(place.index);
    return f();
  }

  template <class Kernel, class... Args>
  Kernel make(Args&&... args) const;

  template <class Kernel, class Method, class... Args>
  auto run(Kernel& kernel, Method method, const Args&... args) const {
    return guarded([&] { return (kernel.*method)(args...); });
  }

  void update_lists(const std::vector<EmaSegment>& pairs, const EmaStepSource& step) const {
    guarded([&] { cuda::update_lists(validator.current_stream(place), pairs, step); });
  }

  void advance_ema(EmaProgress* progress, const EmaClock& clock, const float* skip) const {
    guarded([&] { cuda::advance_ema(validator.current_stream(place), progress, clock, skip); });
  }

  // torch's allocator reuses the scratch memory only for later work of this stream.
  void batch_norm(NormCall call, const NormJob& job) const {
    const size_t bytes = cuda::batch_norm_scratch_bytes(call, job);
    const py::object scratch = bytes > 0 ? host.attr("allocate")(bytes) : py::object();
    void* memory = bytes > 0 ? validator.validate(scratch, place).value().data : nullptr;
    guarded([&] { cuda::batch_norm(validator.current_stream(place), call, job, memory); });
  }

  void count_rnn(const RnnJob& job, int64_t* faults) const {
    guarded([&] { cuda::count_rnn(validator.current_stream(place), job, faults); });
  }

  void add_tokens(const int64_t* lengths, int64_t size, TokenTotal* total) const {
    guarded([&] { cuda::add_tokens(validator.current_stream(place), lengths, size, total); });
  }
};

class TensorWorkspace : public cuda::Workspace {
 public:
  explicit TensorWorkspace(CudaDevice device) : device_(std::move(device)) {}

  char* upload(const std::vector<char>& table, size_t spare) override {
    streams_ = {device_.validator.current_stream(device_.place)};
    table_ = device_.host.attr("upload")(py::bytearray(table.data(), table.size()), spare);
    return device_.validator.validate(table_, device_.place).value().data;
  }

  void* stream() override {
    void* stream = device_.validator.current_stream(device_.place);
    if (std::find(streams_.begin(), streams_.end(), stream) == streams_.end()) {
      device_.host.attr("record_stream")(table_);
      streams_.push_back(stream);
    }
    return stream;
  }

  int64_t result() override { return device_.host.attr("first_word")(table_).cast<int64_t>(); }

 private:
  CudaDevice device_;
  py::object table_;
  std::vector<void*> streams_;  // the streams already passed to record_stream
};

template <class Kernel, class... Args>
Kernel CudaDevice::make(Args&&... args) const {
  const auto workspace = std::make_shared<TensorWorkspace>(*this);
  return guarded([&] { return Kernel(workspace, std::forward<Args>(args)...); });
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  py::class_<CudaDevice> device(module, "Device", py::module_local());
  device.def(py::init([](py::handle torch, int index, py::object host) {
    return CudaDevice{Validator(torch), {cuda::kDeviceType, index}, host};
  }));
  bind_batch_norm(device);
  bind_ema(module, device);
  bind_fold(module, device);
  bind_optim(module, device);
  bind_rnn(device);
}

}  // namespace torchfast
