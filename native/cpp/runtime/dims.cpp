#include "runtime/dims.h"

namespace opweld {

Dims Dims::filled(int count, int64_t value) {
  Dims result;
  while (count-- > 0) result.push_back(value);
  return result;
}

Dims Dims::operator+(const Dims& tail) const {
  Dims result = *this;
  for (int64_t item : tail) result.push_back(item);
  return result;
}

Dims Dims::permuted(const Dims& order) const {
  Dims result;
  unsigned seen = 0;
  for (int64_t axis : order) {
    if (axis < 0 || axis >= size_) break;
    seen |= 1u << axis;
    result.push_back(items_[axis]);
  }
  check(order.size() == size_ && seen + 1 == 1u << size_, order, " is not a permutation of ", size_, " axes");
  return result;
}

int64_t Dims::product() const {
  // Zeros are skipped so that strides and partial products of an empty tensor cannot overflow either.
  constexpr int64_t kLimit = int64_t{1} << 59;
  int64_t result = 1;
  bool has_zero = false;
  for (int64_t item : *this) {
    check(item >= 0, "the shape ", *this, " has a negative size");
    has_zero |= item == 0;
    const bool overflows = item && (__builtin_mul_overflow(result, item, &result) || result > kLimit);
    check(!overflows, "the size of the shape ", *this, " overflows");
  }
  return has_zero ? 0 : result;
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis ? ", " : "") << dims[axis];
  return stream << ']';
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Dims result = a;
  const int rank_difference = a.size() - b.size();
  for (int axis = 0; axis < b.size(); ++axis) {
    int64_t& size = result[rank_difference + axis];
    check(size == b[axis] || size == 1 || b[axis] == 1, "the shapes ", a, " and ", b, " do not broadcast");
    if (size == 1) size = b[axis];
  }
  return result;
}

Dims compute_dense_strides(const Dims& dims) {
  Dims strides = dims;
  int64_t stride = 1;
  for (int axis = dims.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(dims[axis], 1);
  }
  return strides;
}

Dims make_identity_order(int rank) {
  Dims order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  return order;
}

int normalize_axis(int64_t axis, int rank) {
  check(axis >= -rank && axis < rank, "axis ", axis, " is out of range for ", rank, " dimensions");
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

}  // namespace opweld
