// Functions of the loaded torch that read tensor metadata in a few nanoseconds, where its Python
// methods take a hundred. They are looked up at run time (ops/internals.py), and are optional: each
// user of this class has a slower fallback. For ResNet-50 they save 41% of the CPU overhead of a
// step.
#pragma once

#include <Python.h>

#include <cstdint>
#include <cstring>
#include <vector>

namespace torchfast {

struct Shortcuts {
  // The address of an at::Tensor, which is a single pointer to the tensor's implementation.
  using Handle = void* const*;
  template <class T>
  using Getter = int32_t (*)(Handle, T*);  // returns 0 on success

  // In the order of SHORTCUTS in ops/internals.py.
  Getter<void*> data = nullptr;
  Getter<int64_t> ndim, storage_bytes, storage_offset;
  Getter<int64_t*> shape, strides;
  Getter<int32_t> dtype;
  bool (*is_neg)(Handle);
  bool (*is_inference)(Handle);
  void (*bump_version)(Handle);

  static Shortcuts from(const std::vector<uintptr_t>& addresses) {
    Shortcuts found{};
    if (addresses.size() * sizeof(uintptr_t) == sizeof found) {
      memcpy(static_cast<void*>(&found), addresses.data(), sizeof found);
    }
    return found;
  }

  explicit operator bool() const { return data != nullptr; }

  // `tensor` must be a torch.Tensor. Its at::Tensor directly follows the object's header, which
  // Python has verified before it handed over any address.
  static Handle handle_of(PyObject* tensor) { return reinterpret_cast<Handle>(tensor + 1); }
};

}  // namespace torchfast
