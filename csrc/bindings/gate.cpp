#include "bindings/gate.h"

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

}  // namespace

Gate::Gate(py::handle tensor_type, py::handle parameter_type)
    : tensor_type_(py::reinterpret_borrow<py::object>(tensor_type)),
      parameter_type_(py::reinterpret_borrow<py::object>(parameter_type)),
      is_neg_(tensor_type.attr("is_neg")),
      is_conj_(tensor_type.attr("is_conj")),
      untyped_storage_(tensor_type.attr("untyped_storage")),
      api_(exchange_api(tensor_type)) {}

std::optional<View> Gate::peek(py::handle tensor) const {
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(parameter_type_) && !type.is(tensor_type_)) return {};
  dlpack::Tensor borrowed;
  if (api_->borrow_tensor(tensor.ptr(), &borrowed) != 0) {  // meta, sparse, quantized, vmap
    PyErr_Clear();
    return {};
  }
  if (borrowed.ndim > 0 && borrowed.strides == nullptr) return {};
  return View(borrowed);
}

std::optional<View> Gate::admit(py::handle tensor, py::object* storage) const {
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(parameter_type_) && !type.is(tensor_type_)) return {};
  py::object owner;
  uintptr_t start, size;
  try {
    if (call(is_neg_, tensor).ptr() == Py_True) return {};
    owner = call(untyped_storage_, tensor);
    start = integer_from(owner, data_ptr_);
    size = integer_from(owner, nbytes_);
  } catch (const py::error_already_set& error) {  // a kind of tensor that has no storage
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {};
  }
  // Borrowed last, because the calls above may let another thread change the tensor.
  const std::optional<View> view = peek(tensor);
  if (!view || view->itemsize == 0) return {};
  if (view->dtype == DType::kOther && call(is_conj_, tensor).ptr() == Py_True) return {};
  const uintptr_t data = uintptr_t(view->data), extent = view->extent();
  const bool covered = start != 0 && start <= data && data + extent <= start + size;
  if (extent > 0 && (!covered || data % view->itemsize != 0)) return {};
  if (storage != nullptr) *storage = std::move(owner);
  return view;
}

std::optional<View> Gate::admit(py::handle tensor, Place place) const {
  const std::optional<View> view = admit(tensor);
  return view && view->place == place ? view : std::nullopt;
}

void* Gate::current_stream(Place place) const {
  void* stream = nullptr;
  if (api_->current_stream(place.type, place.index, &stream) != 0) throw py::error_already_set();
  return stream;
}

}  // namespace torchfast
