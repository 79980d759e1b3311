// Matmuls of two run-time operands on oneDNN.
#include "ops/matmul/matmul.h"

#include "onednn/defects.h"
#include "onednn/engine.h"
#include "onednn/onednn.h"
#include "runtime/copy.h"
#include "runtime/parallel.h"
#include "runtime/partitioner.h"
#include "runtime/range.h"
#include "runtime/shape_cache.h"

namespace opweld::onednn {
namespace {

dnnl::matmul::primitive_desc create_matmul_desc(const Descriptor& a, const Descriptor& b, const Descriptor& result) {
  return {get_engine(), a, b, result, make_primitive_attr(), /*allow_empty=*/true};
}

// oneDNN takes no zero or negative strides, and needs one of the matrix's axes to be contiguous.
bool has_supported_strides(const Tensor& tensor) {
  if (tensor.is_dense()) return true;
  const int last_axis = tensor.rank() - 1;
  const bool is_matrix = tensor.dims[last_axis] > 1 && tensor.dims[last_axis - 1] > 1;
  return is_matrix && tensor.is_compact() && (tensor.strides[last_axis] == 1 || tensor.strides[last_axis - 1] == 1);
}

// The matmul primitive generates code for each shape.
void multiply_by_primitive(const ShapeCache<dnnl::matmul>& primitives, const Tensor& result, Tensor a, Tensor b) {
  if (!has_supported_strides(a)) a = copy_to_dense(a);
  if (!has_supported_strides(b)) b = copy_to_dense(b);
  const bool all_dense = a.is_dense() && b.is_dense() && result.is_dense();
  const OneDnnThreads threads(result.size() * a.dim(-1) / 16 + b.size());
  const dnnl::matmul primitive =
      primitives.get({a.dims, a.strides, b.dims, b.strides, result.strides, {threads.size()}}, [&] {
        if (!has_supported_strides(result) || (result.dims.back() > 1 && result.strides.back() != 1))
          return dnnl::matmul();
        const auto primitive_desc = create_matmul_desc(describe_tensor(a), describe_tensor(b), describe_tensor(result));
        return all_dense || is_optimized(primitive_desc) ? dnnl::matmul(primitive_desc) : dnnl::matmul();
      });
  if (primitive) {
    execute_primitive(
        primitive,
        {{DNNL_ARG_SRC, wrap_tensor(a)}, {DNNL_ARG_WEIGHTS, wrap_tensor(b)}, {DNNL_ARG_DST, wrap_tensor(result)}});
    return;
  }
  // For some strides oneDNN has only a reference implementation, which is far slower than dense copies.
  const Tensor dense_result = result.is_dense() ? result : Tensor::empty(DType::f32, result.dims);
  multiply_by_primitive(primitives, dense_result, to_dense(a), to_dense(b));
  if (!result.is_dense()) copy_into(result, dense_result);
}

// A batch of matrices in BLAS terms. It copies a tensor whose strides BLAS cannot express.
class BlasOperand {
 public:
  explicit BlasOperand(const Tensor& tensor)
      : row_axis_(tensor.rank() - 2), column_axis_(tensor.rank() - 1), tensor_(tensor) {
    if (!has_blas_layout(column_axis_, row_axis_) && !has_blas_layout(row_axis_, column_axis_))
      tensor_ = copy_to_dense(tensor);
    const bool is_row_major = has_blas_layout(column_axis_, row_axis_);
    const int inner_axis = is_row_major ? column_axis_ : row_axis_,
              outer_axis = is_row_major ? row_axis_ : column_axis_;
    transpose_flag = is_row_major ? 'N' : 'T';
    leading_dimension = tensor_.dims[outer_axis] > 1 ? tensor_.strides[outer_axis] : tensor_.dims[inner_axis];
  }

  float* get_address(int64_t batch_index, int64_t row, int64_t column) const {
    float* address = tensor_.data<float>() + row * tensor_.strides[row_axis_] + column * tensor_.strides[column_axis_];
    for (int axis = row_axis_ - 1; axis >= 0; batch_index /= tensor_.dims[axis--])
      address += batch_index % tensor_.dims[axis] * tensor_.strides[axis];
    return address;
  }

  char transpose_flag;
  int64_t leading_dimension;

 private:
  bool has_blas_layout(int inner_axis, int outer_axis) const {
    return (tensor_.dims[inner_axis] == 1 || tensor_.strides[inner_axis] == 1) &&
           (tensor_.dims[outer_axis] == 1 || tensor_.strides[outer_axis] >= tensor_.dims[inner_axis]);
  }

  int row_axis_, column_axis_;
  Tensor tensor_;
};

// dnnl_sgemm needs no per-shape setup. Each call computes one tile on one thread.
void multiply_by_gemm(const Tensor& result, const Tensor& a, const Tensor& b) {
  const int64_t m = result.dim(-2), n = result.dim(-1), k = a.dim(-1), batch_count = result.size() / (m * n);
  if (n > 1 && result.strides.back() != 1) {
    const Tensor dense_result = Tensor::empty(DType::f32, result.dims);
    multiply_by_gemm(dense_result, a, b);
    return copy_into(result, dense_result);
  }
  constexpr int kPackingCost = 16;  // of one operand, in rows or columns of the result
  const BlasOperand left(a), right(b), target(result);
  const int64_t work = batch_count * (m + kPackingCost) * n * k / 16;
  const Partition partition =
      choose_partition(choose_thread_count(work), batch_count, {m, kPackingCost}, {n, kPackingCost});
  const int64_t tile_count = partition.row_tile_count * partition.column_tile_count;
  parallel_for(batch_count * tile_count, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch_index = task / tile_count, tile_index = task % tile_count;
      const Range rows = Range{0, m}.part(tile_index / partition.column_tile_count, partition.row_tile_count);
      const Range columns = Range{0, n}.part(tile_index % partition.column_tile_count, partition.column_tile_count);
      dnnl::error::wrap_c_api(
          dnnl_sgemm(left.transpose_flag, right.transpose_flag, rows.size(), columns.size(), k, 1,
                     left.get_address(batch_index, rows.first, 0), left.leading_dimension,
                     right.get_address(batch_index, 0, columns.first), right.leading_dimension, 0,
                     target.get_address(batch_index, rows.first, columns.first), target.leading_dimension),
          "dnnl_sgemm failed");
    }
  });
}

// Runs the matmul primitive, or the GEMM where this oneDNN version's primitive has a defect.
void multiply_with_broadcast(const ShapeCache<dnnl::matmul>& primitives, const Tensor& result, const Tensor& a,
                             const Tensor& b) {
  const Dims batch = result.dims.slice(0, result.rank() - 2);
  const MatmulProblem problem{batch.product(), a.dim(-1), a.strides.back() != 1 || a.dim(-2) == 1,
                              a.is_dense() && b.is_dense() && result.is_dense()};
  if (!has_matmul_defect(*version(), problem)) return multiply_by_primitive(primitives, result, a, b);
  multiply_by_gemm(result, a.broadcast_to(batch + Dims{a.dim(-2), a.dim(-1)}),
                   b.broadcast_to(batch + Dims{b.dim(-2), b.dim(-1)}));
}

}  // namespace

Multiply make_multiply(bool broadcasts) {
  if (!broadcasts) {
    // The first call in a process generates code for all shapes, so it is made at load time.
    const Tensor square = Tensor::zeros(DType::f32, {64, 64});
    multiply_by_gemm(Tensor::empty(DType::f32, square.dims), square, square);
    return multiply_by_gemm;
  }
  return [primitives = std::make_shared<ShapeCache<dnnl::matmul>>()](const Tensor& result, const Tensor& a,
                                                                     const Tensor& b) {
    multiply_with_broadcast(*primitives, result, a, b);
  };
}

}  // namespace opweld::onednn
