// Conversion between Python objects and tensors. Every function requires the GIL.
#pragma once

#include <pybind11/numpy.h>

#include "runtime/tensor.h"

namespace opweld {

namespace py = pybind11;

// Keeps a Python object alive; the last owner may release it without holding the GIL.
std::shared_ptr<py::object> retain_object(py::object object);

// A numeric array is borrowed: the caller keeps it alive. A list of them is copied into a sequence, and anything
// else becomes an object tensor.
Tensor borrow_tensor(py::handle value);
// A tensor that owns its memory.
Tensor copy_from_python(py::handle value, Lifetime lifetime);

// The tensor's memory as an array. `tensor` has no blocked layout.
py::object to_python(const Tensor& tensor, bool writable);

}  // namespace opweld
