// Validates a tensor before any kernel gets a raw pointer to its memory.
//
// DLPack's exchange table checks almost nothing. It hands out null or dangling pointers for
// wrapper subclasses and freed storage, and drops the negative bit.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <vector>

#include "bindings/shortcuts.h"
#include "core/view.h"

namespace torchfast {

namespace py = pybind11;

class Validator {
 public:
  // `torch` is an ops.internals.TorchInterface.
  explicit Validator(py::handle torch);

  bool is_plain(py::handle tensor) const {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor.ptr()));
    return type == parameter_type_.ptr() || type == tensor_type_.ptr();
  }

  // The unvalidated view of a plain Tensor or Parameter. Its data must not be dereferenced.
  std::optional<View> peek(py::handle tensor) const;

  // The validated view, or nothing if the tensor must take the torch path. If `storage` is given,
  // it receives the tensor's storage, and the view is valid for as long as that is alive.
  std::optional<View> validate(py::handle tensor, py::object* storage = nullptr) const;
  std::optional<View> validate(py::handle tensor, Place place) const;

  // Tells autograd that these tensors were written through raw pointers.
  void bump_versions(const py::list& tensors) const;

  void* current_stream(Place place) const;
  const Shortcuts& shortcuts() const { return shortcuts_; }

 private:
  std::optional<View> validate_by_shortcuts(py::handle tensor) const;
  std::optional<View> validate_by_methods(py::handle tensor, py::object* storage) const;

  py::object tensor_type_, parameter_type_, increment_version_;
  py::object is_neg_, is_conj_, untyped_storage_;
  py::str data_ptr_{"data_ptr"}, nbytes_{"nbytes"};
  const dlpack::ExchangeApi* api_;
  Shortcuts shortcuts_;
};

// The items of a list that native code takes, and the positions of those that it leaves to torch.
template <class Item>
struct Selection {
  std::vector<Item> items;
  std::vector<size_t> taken, rest;

  Selection() = default;

  template <class Parse>
  Selection(const py::list& list, Parse parse) {
    for (size_t i = 0; i < list.size(); ++i) {
      const std::optional<Item> item = parse(py::tuple(list[i]));
      if (item) items.push_back(*item);
      (item ? taken : rest).push_back(i);
    }
  }
};

}  // namespace torchfast
