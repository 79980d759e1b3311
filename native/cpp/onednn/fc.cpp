// Fully connected layers on oneDNN, with constant [k, columns] weights.
#include "ops/matmul/fc.h"

#include <cstring>
#include <numeric>

#include "onednn/packed_weights.h"
#include "ops/quant/integer_layer.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "runtime/parallel.h"

namespace opweld::onednn {
namespace {

void apply_post_ops_to_row(const std::vector<simd::PostOp>& post_ops, const Tensor& matrix, int64_t row) {
  const int64_t columns = matrix.dims[1];
  OPWELD_SIMD(apply_post_ops)({post_ops.data(), int(post_ops.size())},
                              reinterpret_cast<float*>(matrix.bytes) + row * columns, columns, row, 0, 1, columns);
}

// Inputs: x, bias (optional), then the post-ops' operands. Attributes: weights, row_axes, post_ops.
// bfloat16: rounds x and the weights, and accumulates in float32.
KernelPtr make_float_fc(const Attributes& attributes) {
  const DType dtype = attributes.integer("bfloat16", 0) ? DType::bf16 : DType::f32;
  const Tensor& weights = attributes["weights"].tensor();
  // Memory-mapped weights may be unaligned, so they are copied before the cast.
  const auto packed_weights =
      std::make_shared<PackedWeights>(dtype == DType::f32 ? weights : cast(copy_to_dense(weights), dtype));
  const int64_t row_axes = attributes["row_axes"].integer();
  return make_function_kernel(Layout::strided, Layout::strided, [=, post_ops = PostOps(attributes)](Call& call) {
    const FcShape shape(call.input(0).dims, row_axes, packed_weights->k(), packed_weights->column_count());
    BoundPostOps bound = post_ops.bind(shape.result, call);
    if (call.has(1)) {
      const Tensor& bias =
          bound.operands.emplace_back(to_dense(reshape_tensor(call.input(1), {packed_weights->column_count()})));
      bound.items.insert(bound.items.begin(), {{simd::MapKind::add, 0, 0}, {bias.data<float>(), 0, false}});
    }
    const Tensor result = packed_weights->multiply(
        cast(reshape_tensor(call.input(0), {shape.rows, packed_weights->k()}), dtype), bound.items);
    parallel_for(bound.items.empty() ? 0 : shape.rows, result.size() * 2, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) apply_post_ops_to_row(bound.items, result, row);
    });
    call.output() = reshape_tensor(result, shape.result);
  });
}

// Adds 128 to int8 elements, or subtracts it from uint8 elements: both flip the sign bit.
Tensor convert_signedness(DType dtype, Tensor bytes) {
  if (bytes.dtype == dtype) return bytes;
  Tensor result = Tensor::empty(DType::u8, bytes.dims);
  bytes.dtype = DType::i8;
  copy_unsigned(result, bytes);
  result.dtype = dtype;
  return result;
}

// Inputs: x, x_scale, x_zero, then the post-ops' operands. The scale and the zero point are per tensor or per row.
// Without x_scale the result is int32.
// Attributes: weights and post_ops; per column, zeros and offsets (int32, added to the accumulators), scales and bias
// (float32); quantize, a kernel whose inputs are the result, y_scale and y_zero.
//
// oneDNN's zero points and scales are per tensor, so it computes only the int32 accumulators. Those are exact with
// VNNI or AMX.
class QuantizedFc : public Kernel {
 public:
  explicit QuantizedFc(const Attributes& attributes)
      : weights_(convert_signedness(DType::i8, attributes["weights"].tensor())),
        zero_points_(attributes.copy_tensor("zeros")),
        weight_sums_(Tensor::zeros(DType::i32, zero_points_.dims, Lifetime::session)),
        offsets_(attributes.copy_tensor("offsets")),
        scales_(attributes.copy_tensor("scales")),
        bias_(attributes.copy_tensor("bias")),
        y_scale_(attributes.copy_tensor("y_scale")),
        y_zero_(attributes.copy_tensor("y_zero")),
        quantize_(y_scale_ ? attributes["quantize"].kernel() : nullptr),
        post_ops_(attributes) {
    for (const Tensor* vector : {&zero_points_, &weight_sums_, &offsets_, &scales_, &bias_})
      check(vector->dims == Dims{weights_.column_count()}, "zeros, offsets, scales and bias must have shape ",
            Dims{weights_.column_count()}, "; got ", vector->dims);
    const Tensor weights = to_dense(convert_signedness(DType::i8, attributes["weights"].tensor()));
    int32_t *zeros = zero_points_.data<int32_t>(), *sums = weight_sums_.data<int32_t>();
    const int64_t columns = weights_.column_count();
    if (attributes["weights"].tensor().dtype == DType::u8)
      for (int64_t column = 0; column < columns; ++column) zeros[column] -= 128;
    for (const int8_t *row = weights.data<int8_t>(), *end = row + weights.size(); row < end; row += columns)
      for (int64_t column = 0; column < columns; ++column) sums[column] += row[column] - zeros[column];
    is_symmetric_ = std::count(zeros, zeros + zero_points_.size(), 0) == zero_points_.size();
  }

  Layout accepts(int) const override { return Layout::strided; }

  void run(Call& call) const override {
    const Tensor& input = call.input(0);
    const int64_t k = weights_.k();
    const FcShape shape(input.dims, input.rank() - 1, k, weights_.column_count());
    const auto broadcast_to_rows = [&](const Tensor& parameter) {
      if (!parameter) return parameter;
      const Tensor source = parameter.size() == 1 ? reshape_tensor(parameter, {}) : parameter;
      return to_dense(source.broadcast_to(input.dims.slice(0, input.rank() - 1) + Dims{1}));
    };
    const Tensor x = to_dense(convert_signedness(DType::u8, reshape_tensor(input, {shape.rows, k})));
    const Tensor x_scales = broadcast_to_rows(call.optional(1));
    const std::vector<int32_t> x_zeros = get_unsigned_zero_points(broadcast_to_rows(call.optional(2)), input.dtype);
    const BoundPostOps bound = post_ops_.bind(shape.result, call);
    const float* row_scales = x_scales ? x_scales.data<float>() : nullptr;
    std::vector<simd::PostOp> no_post_ops;
    Tensor result = weights_.multiply(x, no_post_ops);
    parallel_for(shape.rows, result.size() * 2, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        int32_t* accumulators = result.data<int32_t>() + row * weights_.column_count();
        const uint8_t* bytes = x.data<uint8_t>() + row * k;
        subtract_zero_points(accumulators, x_zeros[call.has(2) ? row : 0],
                             is_symmetric_ ? 0 : std::accumulate(bytes, bytes + k, 0));
        if (!row_scales) continue;
        dequantize_row(accumulators, row_scales[row]);
        apply_post_ops_to_row(bound.items, result, row);
      }
    });
    if (x_scales) result.dtype = DType::f32;
    call.output() = reshape_tensor(result, shape.result);
    if (!quantize_) return;
    call.inputs = {std::move(call.output()), y_scale_, y_zero_};
    invoke_kernel(*quantize_, call);
  }

 private:
  // sum((x - x_zero) * (w - w_zero)) = sum(x * w) - x_zero * sum(w - w_zero) - w_zero * sum(x)
  void subtract_zero_points(int32_t* row, int32_t x_zero, int32_t x_sum) const {
    const int32_t *offsets = offsets_.data<int32_t>(), *sums = weight_sums_.data<int32_t>(),
                  *zeros = zero_points_.data<int32_t>();
    for (int64_t column = 0, end = weights_.column_count(); column < end; ++column)
      row[column] += offsets[column] - x_zero * sums[column] - x_sum * zeros[column];
  }

  void dequantize_row(int32_t* row, float x_scale) const {
    const float *scales = scales_.data<float>(), *bias = bias_.data<float>();
    for (int64_t column = 0, end = weights_.column_count(); column < end; ++column) {
      const float value = row[column] * (x_scale * scales[column]) + bias[column];
      std::memcpy(row + column, &value, sizeof value);
    }
  }

  PackedWeights weights_;
  Tensor zero_points_;
  Tensor weight_sums_;  // per column, of the weights minus their zero point
  Tensor offsets_, scales_, bias_, y_scale_, y_zero_;
  KernelPtr quantize_;
  PostOps post_ops_;
  bool is_symmetric_;
};

const KernelFactory fc_factories[] = {{"onednn_fc", make_float_fc},
                                      {"onednn_quantized_fc", [](const Attributes& attributes) -> KernelPtr {
                                         return std::make_shared<QuantizedFc>(attributes);
                                       }}};

}  // namespace
}  // namespace opweld::onednn
