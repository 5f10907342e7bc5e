#include "bindings/watch.h"

namespace torchfast {
namespace {

// Passes to `emit` the words that describe a view, until it returns false.
template <class Emit>
bool describe(const View& view, Emit emit) {
  if (!emit(int64_t(view.data)) || !emit(int64_t{view.place.type} << 32 | view.place.index) ||
      !emit(int64_t{view.format} << 32 | view.ndim)) {
    return false;
  }
  for (int d = 0; d < view.ndim; ++d) {
    if (!emit(view.shape[d]) || !emit(view.strides[d])) return false;
  }
  return true;
}

void append_description(const View& view, std::vector<int64_t>& words) {
  describe(view, [&](int64_t word) { return words.push_back(word), true; });
}

// An update streams the whole model through the cache, so the next check finds it cold.
constexpr size_t kLookAhead = 8;

}  // namespace

Watch::Watch(const Gate& gate, const py::list& slots, const py::list& dicts,
             const py::list& tensors)
    : gate_(gate) {
  for (const py::handle entry : slots) {
    const auto [dict, key, value] = entry.cast<std::tuple<py::dict, py::object, py::object>>();
    slots_.push_back({dict, key, value});
  }
  for (const py::handle entry : dicts) {
    const auto [dict, copy] = entry.cast<std::pair<py::dict, py::dict>>();
    dicts_.push_back({dict, PyDict_GET_SIZE(copy.ptr())});
    for (const auto [key, value] : copy) {
      items_.push_back(py::reinterpret_borrow<py::object>(key));
      items_.push_back(py::reinterpret_borrow<py::object>(value));
    }
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto [tensor, alias] = tensors[i].cast<std::pair<py::object, py::object>>();
    py::object storage;
    if (const auto view = gate.admit(alias, &storage)) {
      tensors_.push_back({tensor, py::weakref(py::handle(storage)), words_.size()});
      append_description(*view, words_);
    } else {
      rest.push_back(i);
    }
  }
}

bool Watch::slots_hold() const {
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (i + kLookAhead < slots_.size()) __builtin_prefetch(slots_[i + kLookAhead].dict.ptr());
    const Slot& slot = slots_[i];
    if (PyDict_GetItemWithError(slot.dict.ptr(), slot.key.ptr()) != slot.value.ptr()) return false;
  }
  return true;
}

bool Watch::dicts_hold() const {
  const py::object* item = items_.data();
  for (size_t i = 0; i < dicts_.size(); ++i) {
    if (i + kLookAhead < dicts_.size()) __builtin_prefetch(dicts_[i + kLookAhead].dict.ptr());
    const auto& [dict, size] = dicts_[i];
    if (PyDict_GET_SIZE(dict.ptr()) != size) return false;
    PyObject *key, *value;
    for (Py_ssize_t n = 0, position = 0; n < size; ++n, item += 2) {
      PyDict_Next(dict.ptr(), &position, &key, &value);
      if (key != item[0].ptr() || value != item[1].ptr()) return false;
    }
  }
  return true;
}

py::object Watch::pin() const {
  py::tuple storages(tensors_.size());
  if (!slots_hold() || !dicts_hold()) return py::none();
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (i + kLookAhead < tensors_.size()) {
      const Tensor& next = tensors_[i + kLookAhead];
      __builtin_prefetch(next.tensor.ptr());
      __builtin_prefetch(next.weak_storage.ptr());
    }
    const Tensor& watched = tensors_[i];
    PyObject* storage = PyObject_CallNoArgs(watched.weak_storage.ptr());
    if (storage == nullptr) throw py::error_already_set();
    PyTuple_SET_ITEM(storages.ptr(), i, storage);
    const auto view = gate_.peek(watched.tensor);
    const int64_t* word = &words_[watched.first_word];
    if (storage == Py_None || !view) return py::none();
    if (!describe(*view, [&](int64_t found) { return found == *word++; })) return py::none();
  }
  return std::move(storages);
}

py::object fingerprint(const Gate& gate, const py::list& tensors) {
  std::vector<int64_t> words;
  for (const py::handle tensor : tensors) {
    const auto view = gate.admit(tensor);
    if (!view) return py::none();
    append_description(*view, words);
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
}

}  // namespace torchfast
