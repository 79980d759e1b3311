#include "python/arrays.h"

#include "python/gil.h"
#include "runtime/copy.h"
#include "runtime/sequence.h"

namespace opweld {
namespace {

const py::dtype& to_numpy_dtype(DType dtype) {
  static auto* const cache = new std::vector<py::dtype>(std::size(kDTypes));
  py::dtype& entry = (*cache)[static_cast<int>(dtype)];
  if (entry) return entry;
  if (dtype == DType::bf16) py::module_::import("ml_dtypes");  // registers the name
  entry = py::dtype(get_dtype_name(dtype));
  return entry;
}

DType from_numpy_dtype(const py::dtype& dtype) {
  if (dtype.kind() == 'O' || dtype.kind() == 'U' || dtype.byteorder() == '>') return DType::object;
  // dtype.name runs Python code, which is slower than a small step. Compare by num: unpickled dtypes are new objects.
  for (DType common :
       {DType::f32, DType::i64, DType::f64, DType::boolean, DType::i32, DType::u8, DType::i8, DType::f16})
    if (dtype.num() == to_numpy_dtype(common).num()) return common;
  return parse_dtype(py::str(dtype.attr("name")));
}

bool is_numeric_array_list(py::handle value) {
  const auto is_numeric_array = [](py::handle item) {
    return py::isinstance<py::array>(item) &&
           from_numpy_dtype(py::reinterpret_borrow<py::array>(item).dtype()) != DType::object;
  };
  return py::isinstance<py::list>(value) && std::all_of(value.begin(), value.end(), is_numeric_array);
}

}  // namespace

std::shared_ptr<py::object> retain_object(py::object object) {
  return {new py::object(std::move(object)), [](py::object* pointer) {
            const GilLock gil_lock;
            delete pointer;
          }};
}

Tensor borrow_tensor(py::handle value) {
  if (is_numeric_array_list(value)) {
    Sequence items;  // copies, since the list may change while the GIL is released
    for (py::handle item : value) items.push_back(copy_from_python(item, Lifetime::request));
    return make_sequence(std::move(items));
  }
  Tensor tensor;
  tensor.dtype = DType::object;
  if (py::isinstance<py::array>(value))
    tensor.dtype = from_numpy_dtype(py::reinterpret_borrow<py::array>(value).dtype());
  if (tensor.dtype == DType::object) {
    tensor.storage = retain_object(py::reinterpret_borrow<py::object>(value));
    return tensor;
  }
  const auto array = py::reinterpret_borrow<py::array>(value);
  tensor.dims = Dims(array.shape(), array.shape() + array.ndim());
  for (int axis = 0; axis < array.ndim(); ++axis) {
    if (array.strides(axis) % array.itemsize()) return copy_from_python(array.attr("copy")(), Lifetime::request);
    tensor.strides.push_back(array.strides(axis) / array.itemsize());
  }
  tensor.bytes = static_cast<char*>(const_cast<void*>(array.data()));
  return tensor;
}

Tensor copy_from_python(py::handle value, Lifetime lifetime) {
  const Tensor tensor = borrow_tensor(value);
  return tensor.dtype == DType::object ? tensor : copy_to_dense(tensor, lifetime);
}

py::object to_python(const Tensor& tensor, bool writable) {
  if (!tensor) return py::none();
  if (is_sequence(tensor)) {
    py::list items;
    for (const Tensor& item : get_sequence_items(tensor)) items.append(to_python(item, writable));
    return std::move(items);
  }
  if (tensor.dtype == DType::object) return *static_cast<py::object*>(tensor.storage.get());
  std::vector<py::ssize_t> strides;
  for (int64_t stride : tensor.strides) strides.push_back(stride * get_element_size(tensor.dtype));
  const py::capsule owner(new std::shared_ptr<void>(tensor.storage),
                          [](void* pointer) { delete static_cast<std::shared_ptr<void>*>(pointer); });
  py::array array(to_numpy_dtype(tensor.dtype), std::vector<py::ssize_t>(tensor.dims.begin(), tensor.dims.end()),
                  strides, tensor.bytes, owner);
  if (!writable) py::detail::array_proxy(array.ptr())->flags &= ~py::detail::npy_api::NPY_ARRAY_WRITEABLE_;
  return std::move(array);
}

}  // namespace opweld
