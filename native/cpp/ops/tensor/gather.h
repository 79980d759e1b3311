// Operators that read by index. Attributes and inputs are ONNX's.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// Wraps a negative index. Throws unless `index` is in [-size, size).
inline int64_t normalize_index(int64_t index, int64_t size) {
  if (__builtin_expect(static_cast<uint64_t>(index) < static_cast<uint64_t>(size), 1)) return index;
  // Unary plus copies the values: `fail` takes references, which would spill both to the stack.
  if (index < -size || index >= size) fail("index ", +index, " is out of range for a dimension of size ", +size);
  return index + size;
}

// Gathers along `axis`, which `index_dims` replaces in the output shape.
Tensor gather_slices(const Tensor& data, int axis, std::vector<int64_t> indices, const Dims& index_dims);

// Maps the indices of GatherElements and ScatterElements to offsets in dense data, row by row.
class ElementIndices {
 public:
  ElementIndices(const Dims& data, const Tensor& indices, int64_t axis);

  int64_t rows() const { return column_count_ ? indices_.size() / column_count_ : 0; }

  // Calls visit(flat position in the indices, offset in the data).
  template <class Visit>
  void visit_row(int64_t row, Visit visit) const {
    const int64_t columns = column_count_, size = axis_size_, axis_stride = axis_stride_,
                  column_stride = strides_.back(), base = get_row_offset(row);
    const int64_t* index = indices_.data<int64_t>() + row * columns;
    if (axis_stride == 1 && column_stride == 0) {  // fast path for the last axis
#pragma GCC unroll 4
      for (int64_t column = 0; column < columns; ++column)
        visit(row * columns + column, base + normalize_index(index[column], size));
      return;
    }
    for (int64_t column = 0; column < columns; ++column)
      visit(row * columns + column, base + column * column_stride + normalize_index(index[column], size) * axis_stride);
  }

 private:
  int64_t get_row_offset(int64_t row) const;

  Tensor indices_;
  Dims strides_;  // zero along the indexed axis
  int64_t column_count_, axis_size_, axis_stride_;
};

// Maps the index tuples of GatherND and ScatterND to offsets in dense data.
struct TupleIndices {
  Dims shape;  // of GatherND's output and ScatterND's updates
  int64_t block_size;
  std::vector<int64_t> offsets;

  TupleIndices(const Dims& data, const Tensor& indices, int64_t batch_dims);
};

KernelPtr make_gather(const Attributes& attributes);
KernelPtr make_gather_elements(const Attributes& attributes);
KernelPtr make_gather_nd(const Attributes& attributes);

}  // namespace opweld
