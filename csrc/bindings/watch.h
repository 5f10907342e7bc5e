// Notices any change to a model that would make a plan's raw pointers wrong.
// Its twin, for when the extension is absent, is in ops/watch.py.
#pragma once

#include "bindings/gate.h"

namespace torchfast {

class Watch {
 public:
  // Each entry ends with what the plan saw: (dict, key, value), (dict, copy), (tensor, alias).
  Watch(const Gate& gate, const py::list& slots, const py::list& dicts, const py::list& tensors);

  // The positions of the tensors that did not pass the gate, which the caller must watch itself.
  std::vector<size_t> rest;

  // None if anything has changed. Otherwise an object that keeps the tensors' memory alive, so
  // that another thread cannot free it under a kernel that has released the GIL.
  py::object pin() const;

 private:
  struct Slot {
    py::object dict, key, value;
  };
  struct Dict {
    py::object dict;
    Py_ssize_t size;
  };
  struct Tensor {
    py::object tensor, weak_storage;
    size_t first_word;
  };

  bool slots_hold() const;
  bool dicts_hold() const;

  Gate gate_;
  std::vector<Slot> slots_;
  std::vector<Dict> dicts_;
  std::vector<py::object> items_;  // the keys and values of `dicts_`, in order
  std::vector<Tensor> tensors_;
  std::vector<int64_t> words_;  // the descriptions of `tensors_`, in order
};

// Equal for two lists exactly when their tensors lie alike in memory. None if one fails the gate.
py::object fingerprint(const Gate& gate, const py::list& tensors);

}  // namespace torchfast
