#include "runtime/tensor.h"

#include <cstring>

namespace opweld {

Tensor Tensor::empty(DType dtype, const Dims& dims, Lifetime lifetime) {
  check(get_element_size(dtype) > 0, "expected a numeric tensor; got ", dtype);
  Tensor tensor;
  tensor.storage = allocate(dims.product() * get_element_size(dtype), lifetime);
  tensor.dtype = dtype;
  tensor.dims = dims;
  tensor.strides = compute_dense_strides(dims);
  tensor.bytes = static_cast<char*>(tensor.storage.get());
  return tensor;
}

Tensor Tensor::allocate_in_order(DType dtype, const Dims& dims, const Dims& order) {
  Tensor tensor = empty(dtype, dims.permuted(order));
  const Dims strides = tensor.strides;
  for (int index = 0; index < order.size(); ++index) tensor.strides[order[index]] = strides[index];
  tensor.dims = dims;
  return tensor;
}

Tensor Tensor::zeros(DType dtype, const Dims& dims, Lifetime lifetime) {
  Tensor tensor = empty(dtype, dims, lifetime);
  std::memset(tensor.bytes, 0, tensor.size() * get_element_size(dtype));
  return tensor;
}

std::vector<int64_t> Tensor::to_integers() const {
  std::vector<int64_t> result;
  dispatch_type<int64_t, int32_t>(dtype, [&](auto zero) {
    const auto* items = data<decltype(zero)>();
    result.assign(items, items + size());
  });
  return result;
}

Dims Tensor::to_dims() const {
  const std::vector<int64_t> items = to_integers();
  return {items.begin(), items.end()};
}

bool Tensor::is_dense() const {
  if (blocked) return false;
  int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (dims[axis] != 1 && strides[axis] != expected) return size() == 0;
    expected *= dims[axis];
  }
  return true;
}

bool Tensor::is_compact() const { return is_dense() || (!blocked && transposed(memory_order()).is_dense()); }

Dims Tensor::memory_order() const {
  // Axes of size 1 and broadcast axes have no meaningful stride, so they keep their positions.
  Dims order = make_identity_order(rank());
  const auto has_stride = [&](int axis) { return dims[axis] > 1 && strides[axis] != 0; };
  for (int a = 0; a < rank(); ++a)
    for (int b = a + 1; has_stride(a) && b < rank(); ++b)
      if (has_stride(b) && std::abs(strides[order[b]]) > std::abs(strides[order[a]])) std::swap(order[a], order[b]);
  return order;
}

Tensor Tensor::transposed(const Dims& order) const {
  Tensor view = *this;
  view.dims = dims.permuted(order);
  view.strides = strides.permuted(order);
  return view;
}

Tensor Tensor::sliced(int axis, int64_t start, int64_t count, int64_t step) const {
  Tensor view = *this;
  view.dims[axis] = count;
  if (view.size() > 0) view.bytes += start * strides[axis] * get_element_size(dtype);
  if (count > 1) view.strides[axis] *= step;
  return view;
}

Tensor Tensor::broadcast_to(const Dims& shape) const {
  const int rank_difference = shape.size() - rank();
  check(rank_difference >= 0 && shape.product() >= 0, "the shape ", dims, " does not broadcast to ", shape);
  Tensor view = *this;
  view.dims = shape;
  view.strides = Dims::filled(rank_difference, 0) + strides;
  for (int axis = 0; axis < rank(); ++axis) {
    check(dims[axis] == 1 || dims[axis] == shape[rank_difference + axis], "the shape ", dims, " does not broadcast to ",
          shape);
    if (dims[axis] == 1) view.strides[rank_difference + axis] = 0;
  }
  return view;
}

std::optional<Tensor> Tensor::try_reshape(const Dims& shape) const {
  check(shape.product() == size(), "cannot reshape ", dims, " to ", shape);
  if (blocked) return std::nullopt;
  Tensor view = *this;
  view.dims = shape;
  view.strides = compute_dense_strides(shape);
  if (is_dense()) return view;
  // From the innermost axis out, `contiguous_count` counts the evenly spaced elements that no new axis covers yet.
  int source_axis = rank();
  int64_t contiguous_count = 1, stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    while (contiguous_count % shape[axis] != 0) {
      if (dims[--source_axis] == 1) continue;
      if (contiguous_count == 1) stride = strides[source_axis];
      if (strides[source_axis] != stride * contiguous_count) return std::nullopt;
      contiguous_count *= dims[source_axis];
    }
    view.strides[axis] = stride;
    stride *= shape[axis];
    contiguous_count /= shape[axis];
  }
  return view;
}

}  // namespace opweld
