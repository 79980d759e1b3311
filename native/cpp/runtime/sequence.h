// A sequence of tensors is passed through a plan as an object of rank 1. Python's objects have rank 0.
#pragma once

#include "runtime/tensor.h"

namespace opweld {

using Sequence = std::vector<Tensor>;  // none has a blocked layout

inline bool is_sequence(const Tensor& tensor) { return tensor.dtype == DType::object && tensor.rank() == 1; }

inline Tensor make_sequence(Sequence items) {
  Tensor tensor;
  tensor.dtype = DType::object;
  tensor.dims = tensor.strides = {1};
  tensor.storage = std::make_shared<Sequence>(std::move(items));
  return tensor;
}

inline Sequence& get_sequence_items(const Tensor& tensor) {
  check(is_sequence(tensor), "expected a sequence of numeric tensors; got ", tensor.dtype);
  return *static_cast<Sequence*>(tensor.storage.get());
}

}  // namespace opweld
