#include "bindings/change_detector.h"

#include <algorithm>
#include <utility>

namespace torchfast {
namespace {

// Returns a new reference to the target of `weak`, or null.
PyObject* referent(py::handle weak) {
#if PY_VERSION_HEX < 0x030D0000
  PyObject* object = PyWeakref_GET_OBJECT(weak.ptr());
  return object == Py_None ? nullptr : Py_NewRef(object);
#else
  PyObject* object = nullptr;
  PyWeakref_GetRef(weak.ptr(), &object);
  return object;
#endif
}

}  // namespace

std::vector<size_t> ChangeDetector::add(const py::list& dicts, const py::list& tensors) {
  epoch_ = UINT64_MAX;
  for (const py::handle entry : dicts) {
    const auto [dict, seen, whole] = entry.cast<std::tuple<py::dict, py::dict, bool>>();
    dicts_.push_back({dict, items_.size(), seen.size(), whole});
    if (!versions_.emplace_back(dict.ptr()).exists()) unversioned_.push_back(dicts_.size() - 1);
    for (const auto [key, value] : seen) {
      items_.push_back(
          {py::reinterpret_borrow<py::object>(key), py::reinterpret_borrow<py::object>(value)});
    }
  }
  std::vector<size_t> rest;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto [object, alias, is_written, on_move] =
        tensors[i].cast<std::tuple<py::object, py::object, bool, py::object>>();
    py::object storage;
    const auto view = validator_.validate(alias, &storage);
    if (!view) {
      rest.push_back(i);
      continue;
    }
    if (!on_move.is_none()) movable_[object.ptr()] = tensors_.size();
    tensors_.push_back({object, {}, nullptr, nullptr, words_.size(), view->ndim, 0});
    details_.push_back({on_move, view->place, view->format, view->extent(), is_written});
    words_.insert(words_.end(), view->shape, view->shape + view->ndim);
    words_.insert(words_.end(), view->strides, view->strides + view->ndim);
    remember_memory(tensors_.back(), alias, *view, storage);
  }
  find_written_spans();
  return rest;
}

void ChangeDetector::find_written_spans() {
  std::vector<Span> written;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const uintptr_t begin = uintptr_t(tensors_[i].data), end = begin + details_[i].extent;
    if (details_[i].is_written && begin < end) written.push_back({begin, end, i});
  }
  written_ = SortedSpans(std::move(written));
}

// If `seen` is only an alias, `implementation` stays null, so that the next check validates the
// tensor itself.
void ChangeDetector::remember_memory(Tensor& tensor, py::handle seen, const View& view,
                                     py::handle storage) const {
  tensor.data = view.data;
  tensor.implementation = nullptr;
  if (const Shortcuts& torch = validator_.shortcuts()) {
    const auto handle = Shortcuts::handle_of(seen.ptr());
    torch.dtype(handle, &tensor.torch_dtype);
    if (seen.is(tensor.object)) tensor.implementation = *handle;
  }
  tensor.weak_storage = py::weakref(storage);
}

int ChangeDetector::traverse(visitproc visit, void* arg) const {
  for (const Dict& dict : dicts_) Py_VISIT(dict.dict.ptr());
  for (const Item& item : items_) Py_VISIT(item.value.ptr());
  for (const Tensor& tensor : tensors_) Py_VISIT(tensor.object.ptr());
  return 0;
}

bool ChangeDetector::items_unchanged(const Dict& dict) {
  if (dict.whole && size_t(PyDict_GET_SIZE(dict.dict.ptr())) != dict.items) return false;
  for (size_t i = dict.first_item; i < dict.first_item + dict.items; ++i) {
    Item& item = items_[i];
    // A key that is a tensor is hashed in Python, where Ctrl-C may arrive.
    PyObject* value = PyDict_GetItemWithError(dict.dict.ptr(), item.key.ptr());
    if (value == nullptr && PyErr_Occurred()) throw py::error_already_set();
    if (value == item.value.ptr()) continue;
    if (PySet_CheckExact(item.value.ptr())) {
      if (value != nullptr && PySet_Contains(item.value.ptr(), item.key.ptr()) == 1) continue;
      return false;
    }
    const auto movable = movable_.find(item.value.ptr());
    if (value == nullptr || movable == movable_.end()) return false;
    const size_t position = movable->second;
    movable_.erase(movable);
    if (!movable_.emplace(value, position).second) return false;  // it is tied to another tensor
    const py::object replaced = item.value;  // freeing it may run Python code, so that comes last
    tensors_[position].implementation = nullptr;
    tensors_[position].object = item.value = py::reinterpret_borrow<py::object>(value);
  }
  return true;
}

bool ChangeDetector::dicts_unchanged() {
  const uint64_t epoch = DictVersion::epoch();
  if (epoch == epoch_) {
    const auto holds = [&](size_t position) { return items_unchanged(dicts_[position]); };
    return std::all_of(unversioned_.begin(), unversioned_.end(), holds);
  }
  epoch_ = epoch;
  for (size_t i = 0; i < versions_.size(); ++i) {
    if (!versions_[i].may_have_changed()) continue;
    versions_[i].mark();
    if (!items_unchanged(dicts_[i])) return false;
  }
  return true;
}

bool ChangeDetector::has_layout(const Tensor& tensor, int64_t ndim, const int64_t* shape,
                                const int64_t* strides) const {
  if (ndim != tensor.ndim) return false;
  const int64_t* words = words_.data() + tensor.first_word;
  int64_t differences = 0;
  for (int d = 0; d < ndim; ++d) {
    differences |= (shape[d] ^ words[d]) | (strides[d] ^ words[ndim + d]);
  }
  return differences == 0;
}

bool ChangeDetector::is_alike(size_t position, const View& view) const {
  const Details& details = details_[position];
  return view.place == details.place && view.format == details.format &&
         has_layout(tensors_[position], view.ndim, view.shape, view.strides);
}

// The quick test that a tensor has not changed. If it fails, `follow` does the full test.
bool ChangeDetector::metadata_unchanged(size_t position) const {
  const Tensor& tensor = tensors_[position];
  const Shortcuts& torch = validator_.shortcuts();
  if (!torch || tensor.data == nullptr) {  // an empty tensor's address does not tell its device
    const auto view = validator_.peek(tensor.object);
    return view && view->data == tensor.data && is_alike(position, *view);
  }
  if (tensor.implementation == nullptr || !validator_.is_plain(tensor.object)) return false;
  const auto handle = Shortcuts::handle_of(tensor.object.ptr());
  if (*handle != tensor.implementation) return false;  // as after torch.utils.swap_tensors
  void* data;
  int64_t ndim, *shape, *strides;
  int32_t dtype;
  const int32_t failed = torch.data(handle, &data) | torch.dtype(handle, &dtype) |
                         torch.ndim(handle, &ndim) | torch.shape(handle, &shape) |
                         torch.strides(handle, &strides);
  return !failed && data == tensor.data && dtype == tensor.torch_dtype &&
         has_layout(tensor, ndim, shape, strides);
}

// Validates a tensor again, and gives the cache its new address if it has moved. Returns false if
// the cache is stale.
bool ChangeDetector::follow(size_t position, bool allow_moves) {
  Tensor& tensor = tensors_[position];
  const Details& details = details_[position];
  py::object storage;
  const auto view = validator_.validate(tensor.object, &storage);
  if (!view || !is_alike(position, *view)) return false;
  const uintptr_t address = uintptr_t(view->data);
  const bool moved = view->data != tensor.data;
  if (moved && (!allow_moves || details.on_move.is_none())) return false;
  if (moved && details.is_written) {
    has_written_tensor_moved_ = true;  // `check` tests for overlaps after all moves
  } else if (moved && written_.touches(address, address + details.extent)) {
    return false;
  }
  remember_memory(tensor, tensor.object, *view, storage);
  if (moved) details.on_move(address);
  return true;
}

py::object ChangeDetector::check(bool allow_moves) {
  if (std::exchange(stale_, true) || !dicts_unchanged()) return py::none();
  py::tuple storages(tensors_.size());
  for (size_t i = 0; i < tensors_.size(); ++i) {
    PyObject* storage = metadata_unchanged(i) ? referent(tensors_[i].weak_storage) : nullptr;
    if (storage == nullptr && follow(i, allow_moves)) storage = referent(tensors_[i].weak_storage);
    if (storage == nullptr) return py::none();
    PyTuple_SET_ITEM(storages.ptr(), i, storage);
  }
  if (std::exchange(has_written_tensor_moved_, false)) {
    find_written_spans();
    if (!written_.are_disjoint()) return py::none();
  }
  stale_ = false;
  return std::move(storages);
}

}  // namespace torchfast
