#include "bindings/validator.h"

#include <pybind11/stl.h>

#include <algorithm>

namespace torchfast {
namespace {

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object call(py::handle function, py::handle argument) {
  return checked(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

uintptr_t integer_from(py::handle object, py::handle method) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr())).cast<uintptr_t>();
}

const dlpack::ExchangeApi* exchange_api(py::handle tensor_type) {
  const py::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw py::error_already_set();
  while (api != nullptr && api->major != dlpack::kMajorVersion) {
    api = static_cast<const dlpack::ExchangeApi*>(api->previous);
  }
  if (api == nullptr) throw py::import_error("this torch offers no DLPack 1.x exchange table");
  if (api->borrow_tensor == nullptr) throw py::import_error("this torch lends no DLPack tensors");
  return api;
}

bool lies_inside(const View& view, uintptr_t storage, uintptr_t storage_bytes) {
  const uintptr_t data = uintptr_t(view.data), extent = view.extent();
  const bool covered = storage != 0 && storage <= data && data + extent <= storage + storage_bytes;
  return extent == 0 || (covered && (data & (view.itemsize - 1)) == 0);
}

}  // namespace

Validator::Validator(py::handle torch)
    : tensor_type_(torch.attr("tensor_type")),
      parameter_type_(torch.attr("parameter_type")),
      increment_version_(torch.attr("increment_version")),
      is_neg_(tensor_type_.attr("is_neg")),
      is_conj_(tensor_type_.attr("is_conj")),
      untyped_storage_(tensor_type_.attr("untyped_storage")),
      api_(exchange_api(tensor_type_)),
      shortcuts_(Shortcuts::from(torch.attr("shortcuts").cast<std::vector<uintptr_t>>())) {}

std::optional<View> Validator::peek(py::handle tensor) const {
  if (!is_plain(tensor)) return {};
  dlpack::Tensor borrowed;
  if (api_->borrow_tensor(tensor.ptr(), &borrowed) != 0) {  // meta, sparse, quantized, vmap
    PyErr_Clear();
    return {};
  }
  if (borrowed.ndim > 0 && borrowed.strides == nullptr) return {};
  return View(borrowed);
}

std::optional<View> Validator::validate(py::handle tensor, py::object* storage) const {
  if (!is_plain(tensor)) return {};
  if (shortcuts_ && storage == nullptr) {
    if (const auto view = validate_by_shortcuts(tensor)) return view;
  }
  return validate_by_methods(tensor, storage);
}

// The fast path for ordinary tensors. It leaves all others to `validate_by_methods`.
std::optional<View> Validator::validate_by_shortcuts(py::handle tensor) const {
  const std::optional<View> view = peek(tensor);
  if (!view || view->data == nullptr || view->dtype == DType::kOther) return {};
  const auto handle = Shortcuts::handle_of(tensor.ptr());
  int64_t offset, size;
  if (shortcuts_.is_neg(handle) || shortcuts_.storage_offset(handle, &offset) != 0) return {};
  const uintptr_t start = uintptr_t(view->data) - offset * view->itemsize;
  if (start == 0 || shortcuts_.storage_bytes(handle, &size) != 0) return {};
  return lies_inside(*view, start, size) ? view : std::nullopt;
}

std::optional<View> Validator::validate_by_methods(py::handle tensor, py::object* storage) const {
  py::object owner;
  uintptr_t start, size;
  try {
    if (call(is_neg_, tensor).ptr() == Py_True) return {};
    if (call(is_conj_, tensor).ptr() == Py_True) return {};
    owner = call(untyped_storage_, tensor);
    start = integer_from(owner, data_ptr_);
    size = integer_from(owner, nbytes_);
  } catch (const py::error_already_set& error) {  // a kind of tensor that has no storage
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {};
  }
  // Borrowed last, because the calls above may let another thread change the tensor.
  const std::optional<View> view = peek(tensor);
  if (!view || view->itemsize == 0 || !lies_inside(*view, start, size)) return {};
  if (storage != nullptr) *storage = std::move(owner);
  return view;
}

void Validator::bump_versions(const py::list& tensors) const {
  const auto is_plain_tensor = [&](py::handle tensor) { return is_plain(tensor); };
  if (!shortcuts_ || !std::all_of(tensors.begin(), tensors.end(), is_plain_tensor)) {
    increment_version_(tensors);
    return;
  }
  for (size_t i = 0, count = tensors.size(); i < count; ++i) {
    const auto handle = Shortcuts::handle_of(PyList_GET_ITEM(tensors.ptr(), i));
    if (!shortcuts_.is_inference(handle)) shortcuts_.bump_version(handle);
  }
}

std::optional<View> Validator::validate(py::handle tensor, Place place) const {
  const std::optional<View> view = validate(tensor);
  return view && view->place == place ? view : std::nullopt;
}

void* Validator::current_stream(Place place) const {
  void* stream = nullptr;
  if (api_->current_stream(place.type, place.index, &stream) != 0) throw py::error_already_set();
  return stream;
}

}  // namespace torchfast
