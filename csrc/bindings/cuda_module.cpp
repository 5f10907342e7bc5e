// torchfast.ops._cuda. Memory and the current device stay torch's business: `host` is an
// ops.cuda.Host, which does both.
#include "bindings/device.h"
#include "cuda/ema.h"
#include "cuda/fold.h"
#include "cuda/rnn.h"
#include "cuda/runtime.h"

namespace torchfast {
namespace {

struct CudaDevice {
  using Ema = cuda::Ema;
  using Fold = cuda::Fold;

  Gate gate;
  Place place;
  py::object host;

  // Runs `f` with this device current. torch's guard restores the previous device, because it
  // can do so without creating a context there, which cudaSetDevice cannot.
  template <class F>
  auto guarded(F f) const {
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

  void count_rnn(const RnnJob& job, int64_t* faults) const {
    guarded([&] { cuda::count_rnn(gate.current_stream(place), job, faults); });
  }

  void add_tokens(const int64_t* lengths, int64_t size, TokenTotal* total) const {
    guarded([&] { cuda::add_tokens(gate.current_stream(place), lengths, size, total); });
  }
};

class TensorWorkspace : public cuda::Workspace {
 public:
  explicit TensorWorkspace(CudaDevice device) : device_(std::move(device)) {}

  char* upload(const std::vector<char>& table, size_t spare) override {
    on_default_stream_ = device_.gate.current_stream(device_.place) == nullptr;
    table_ = device_.host.attr("upload")(py::bytearray(table.data(), table.size()), spare);
    return device_.gate.admit(table_, device_.place).value().data;
  }

  void* stream() override {
    void* stream = device_.gate.current_stream(device_.place);
    if (stream != nullptr || !on_default_stream_) device_.host.attr("keep")(table_);
    return stream;
  }

  int64_t result() override { return device_.host.attr("first_word")(table_).cast<int64_t>(); }

 private:
  CudaDevice device_;
  py::object table_;
  bool on_default_stream_ = true;
};

template <class Kernel, class... Args>
Kernel CudaDevice::make(Args&&... args) const {
  const auto workspace = std::make_shared<TensorWorkspace>(*this);
  return guarded([&] { return Kernel(workspace, std::forward<Args>(args)...); });
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  py::class_<CudaDevice> device(module, "Device", py::module_local());
  device.def(
      py::init([](py::handle tensor_type, py::handle parameter_type, int index, py::object host) {
        return CudaDevice{Gate(tensor_type, parameter_type), {cuda::kDeviceType, index}, host};
      }));
  bind_ema(module, device);
  bind_fold(module, device);
  bind_rnn(device);
}

}  // namespace torchfast
