// Shared by quantized matmuls and convolutions: zero points, scales, bias, post-ops and requantization.
#pragma once

#include <optional>

#include "gemm/dot_matrix.h"
#include "ops/matmul/post_ops.h"

namespace opweld {

// Checks that `dtype` is uint8 or int8, and that the zero points have that type unless they are omitted.
void check_quantized_types(DType dtype, const Tensor& zeros = {});

// Returns the zero points of a tensor of `dtype` as unsigned values, so plus 128 for int8. Omitted ones are 0.
std::vector<int32_t> get_unsigned_zero_points(const Tensor& zeros, DType dtype);

// Copies uint8 or int8 elements as unsigned ones, into a tensor of uint8 or int16.
void copy_unsigned(const Tensor& target, const Tensor& source);

// Inputs: x, x_scale, x_zero, residual, then the post-ops' operands. Without x_scale the result is int32.
// Attributes, each of one item or one per column: scales, zeros, and bias (float32, or int32 to add to the sums).
// post_ops. For a result of bytes: y_scale, y_zero, y_signed. With a residual, of uint8: residual_scale,
// residual_zero, and sum_scale and sum_zero for the sum, of uint8 too.
class IntegerLayer {
 public:
  // `weights` is [groups, segments, segment size, columns per group]. A depthwise layer has one column per group.
  IntegerLayer(const Tensor& weights, const Attributes& attributes, bool depthwise = false,
               Lifetime lifetime = Lifetime::session);

  // uint8 or int16. `run` reads up to 3 bytes past each segment, unless has_whole_k_groups().
  DType input_type() const { return element_size_ == 1 ? DType::u8 : DType::i16; }
  bool has_whole_k_groups() const { return depthwise_ || segment_size_ * element_size_ % 4 == 0; }
  const std::string& variant() const { return matrix_->packed().format().name; }
  DType get_output_type(const Call& call) const;

  // `args` describes only the rows of a. `result` is a dense matrix once its axes are permuted by `order`. row_scales
  // and row_zeros have one element, or one per row; the zero points are unsigned.
  void run(const Call& call, MatmulArgs args, const Tensor& row_scales, const std::vector<int32_t>& row_zeros,
           const Tensor& result, const Dims& order) const;

 private:
  void pack_depthwise(const Tensor& weights, Lifetime lifetime);
  void pack_matrix(const Tensor& weights, Lifetime lifetime);
  std::vector<int32_t> compute_row_sums(const MatmulArgs& args) const;
  Tensor compute_chain_norms(const MatmulArgs& args) const;

  bool depthwise_;
  int64_t groups_, segment_count_, segment_size_, columns_, element_size_ = 1;
  std::optional<DotMatrix> matrix_;
  // Per column. The sums are of the weights minus their zero points, and zero_points_ is empty if all are 0.
  std::vector<int32_t> column_sums_, zero_points_, integer_bias_;
  std::vector<float> scales_, bias_;
  PostOps post_ops_;
  simd::DotParams params_;
  float y_scale_;
  DType quantized_type_;
};

}  // namespace opweld
