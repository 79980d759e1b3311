#include "ops/quant/integer_layer.h"

#include <numeric>

#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

constexpr int64_t kPadding = get_lane_count(Isa::avx512);  // arrays per column are read in whole vectors

template <class T>
std::vector<T> expand_to_columns(const Tensor& tensor, int64_t columns) {
  std::vector<T> items(columns + kPadding);
  if (!tensor) return items;
  check(tensor.size() == 1 || tensor.size() == columns, "expected 1 or ", columns,
        " scales, zero points or biases, and got the shape ", tensor.dims);
  const Tensor typed = to_dense(cast(copy_to_dense(tensor), kDTypeOf<T>));
  for (int64_t column = 0, stride = tensor.size() > 1; column < columns; ++column)
    items[column] = typed.data<T>()[column * stride];
  return items;
}

Tensor get_optional_tensor(const Attributes& attributes, const char* name) {
  return attributes.has(name) ? attributes[name].tensor() : Tensor();
}

simd::QuantizationRange make_quantization_range(int64_t zero, bool is_signed) {
  const float low = (is_signed ? -128 : 0) - zero;
  return {low, low + 255, static_cast<int32_t>(zero)};
}

}  // namespace

void check_quantized_types(DType dtype, const Tensor& zeros) {
  check(dtype == DType::u8 || dtype == DType::i8, "expected a tensor of uint8 or int8, and got ", dtype);
  check(!zeros || zeros.dtype == dtype, "expected a zero point of its tensor's type, ", dtype, "; got ", zeros.dtype);
}

std::vector<int32_t> get_unsigned_zero_points(const Tensor& zeros, DType dtype) {
  check_quantized_types(dtype, zeros);
  const int sign_bit = dtype == DType::i8 ? 128 : 0;
  if (!zeros) return {sign_bit};
  const Tensor bytes = to_dense(zeros);
  std::vector<int32_t> result(bytes.size());
  for (size_t index = 0; index < result.size(); ++index)
    result[index] = static_cast<uint8_t>(bytes.bytes[index] ^ sign_bit);
  return result;
}

void copy_unsigned(const Tensor& target, const Tensor& source) {
  check_quantized_types(source.dtype);
  if (source.dtype == target.dtype) return copy_into(target, source);
  const uint8_t sign_bit = source.dtype == DType::i8 ? 128 : 0;
  for_each_tile({&target, &source}, 1, [&](const Tile& tile) {
    const auto convert = [&tile, sign_bit](auto zero) {
      const int64_t columns = tile.columns, output_stride = tile.views[0].column_stride,
                    stride = tile.views[1].column_stride;
      for (int64_t row = 0; row < tile.rows; ++row) {
        auto* output = tile.views[0].row<decltype(zero)>(row);
        const uint8_t* input = tile.views[1].row<uint8_t>(row);
        if (output_stride == 1 && stride == 1)
          for (int64_t index = 0; index < columns; ++index) output[index] = input[index] ^ sign_bit;
        else
          for (int64_t index = 0; index < columns; ++index)
            output[index * output_stride] = input[index * stride] ^ sign_bit;
      }
    };
    target.dtype == DType::u8 ? convert(uint8_t{}) : convert(int16_t{});
  });
}

IntegerLayer::IntegerLayer(const Tensor& weights, const Attributes& attributes, bool depthwise, Lifetime lifetime)
    : depthwise_(depthwise),
      groups_(weights.dims[0]),
      segment_count_(weights.dims[1]),
      segment_size_(weights.dims[2]),
      columns_(groups_ * weights.dims[3]),
      zero_points_(expand_to_columns<int32_t>(get_optional_tensor(attributes, "zeros"), columns_)),
      scales_(expand_to_columns<float>(get_optional_tensor(attributes, "scales"), columns_)),
      post_ops_(attributes),
      y_scale_(attributes.real("y_scale", 1)),
      quantized_type_(attributes.integer("y_signed", 0) ? DType::i8 : DType::u8) {
  check_quantized_types(weights.dtype);
  const Tensor bias = get_optional_tensor(attributes, "bias");
  integer_bias_ = expand_to_columns<int32_t>(bias.dtype == DType::i32 ? bias : Tensor(), columns_);
  bias_ = expand_to_columns<float>(bias.dtype == DType::i32 ? Tensor() : bias, columns_);
  column_sums_.resize(columns_ + kPadding);
  params_.segment_count = segment_count_;
  params_.k_groups = 1;
  depthwise ? pack_depthwise(weights, lifetime) : pack_matrix(weights, lifetime);
  if (depthwise || std::all_of(zero_points_.begin(), zero_points_.end(), [](int32_t zero) { return zero == 0; }))
    zero_points_.clear();

  simd::DotParams& params = params_;
  params.quantize_output = attributes.has("y_scale");
  params.inverse_scale = 1 / y_scale_;
  params.output_range = make_quantization_range(attributes.integer("y_zero", 0), quantized_type_ == DType::i8);
  const float sum_scale = attributes.real("sum_scale", 1);
  params.result_weight = y_scale_ / sum_scale;
  params.residual_weight = attributes.real("residual_scale", 1) / sum_scale;
  params.residual_shift = -params.residual_weight * attributes.integer("residual_zero", 0);
  params.sum_range = make_quantization_range(attributes.integer("sum_zero", 0), false);
}

void IntegerLayer::pack_depthwise(const Tensor& weights, Lifetime lifetime) {
  const Tensor weights_i32 = to_dense(cast(weights, DType::i32));
  for (int64_t index = 0; index < weights_i32.size(); ++index) {
    int32_t& weight = weights_i32.data<int32_t>()[index];
    column_sums_[index / segment_count_] += weight -= zero_points_[index / segment_count_];
    weight &= 0xffff;
  }
  matrix_ = DotMatrix(simd::Dot::depthwise, weights_i32.transposed({3, 1, 2, 0}), {}, lifetime);
}

void IntegerLayer::pack_matrix(const Tensor& weights, Lifetime lifetime) {
  const simd::Dot dot = select_exact_dot(weights);
  matrix_ = DotMatrix(dot, weights, {}, lifetime);
  element_size_ = dot == simd::Dot::s16 ? 2 : 1;
  params_.k_groups = divide_up(segment_size_ * element_size_, 4);
  // The column sums are the matmul with a row of ones.
  std::vector<int32_t> column_offsets(columns_ + kPadding);
  for (int64_t column = 0; column < columns_; ++column) {
    if (weights.dtype == DType::u8) zero_points_[column] -= 128;
    column_offsets[column] = -zero_points_[column] * segment_count_ * segment_size_;
  }
  const std::vector<int32_t> ones(params_.k_groups, element_size_ == 1 ? 0x01010101 : 0x00010001);
  const std::vector<int64_t> k_offsets(segment_count_);
  const simd::DotParams params{segment_count_, params_.k_groups, column_offsets.data()};
  MatmulArgs args{1, ones.data(), 0, reinterpret_cast<float*>(column_sums_.data())};
  args.k_offsets = k_offsets.data();
  matrix_->multiply(args, params);
}

DType IntegerLayer::get_output_type(const Call& call) const {
  return call.has(3) ? DType::u8 : params_.quantize_output ? quantized_type_ : call.has(1) ? DType::f32 : DType::i32;
}

// Returns [groups, rows].
std::vector<int32_t> IntegerLayer::compute_row_sums(const MatmulArgs& args) const {
  std::vector<int32_t> sums(groups_ * args.rows);
  parallel_for(sums.size(), sums.size() * segment_count_ * segment_size_ / 4, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = index % args.rows, start = args.row_offsets ? args.row_offsets[row] : row * args.a_stride;
      const uint8_t* const data = static_cast<const uint8_t*>(args.a) + start + index / args.rows * args.group_stride;
      // The high byte of an int16 is zero, so bytes can be added in either case.
      for (const int64_t* segment = args.k_offsets; segment < args.k_offsets + segment_count_; ++segment)
        sums[index] += std::accumulate(data + *segment, data + *segment + segment_size_ * element_size_, 0);
    }
  });
  return sums;
}

// Returns an omitted tensor unless chains apply: see simd::kChainBytes.
Tensor IntegerLayer::compute_chain_norms(const MatmulArgs& args) const {
  constexpr int64_t kMinColumns = 64;  // for fewer, the norms cost more than they save
  const bool has_dense_rows = args.row_offsets || args.a_stride == segment_size_;
  if (matrix_->dot() != simd::Dot::u8s8 || groups_ > 1 || columns_ < kMinColumns || !has_dense_rows) return {};
  const int64_t *const k_end = args.k_offsets + segment_count_, *const rows = args.row_offsets;
  const int64_t size_bits = std::accumulate(args.k_offsets, k_end, segment_size_, std::bit_or());
  if (std::accumulate(rows, rows + (rows ? args.rows : 0), size_bits, std::bit_or()) % simd::kChainBytes) return {};
  // The offsets ascend.
  const int64_t last_row = rows ? rows[args.rows - 1] : (args.rows - 1) * args.a_stride;
  const int64_t count = (last_row + k_end[-1] + segment_size_) / simd::kChainBytes;
  const Tensor norms = Tensor::empty(DType::i32, {count + simd::kChainPadding});
  parallel_for(count, count * simd::kChainBytes / 4, [&](int64_t begin, int64_t end) {
    OPWELD_SIMD(compute_chain_norms)(norms.data<int32_t>() + begin,
                                     static_cast<const uint8_t*>(args.a) + begin * simd::kChainBytes, end - begin);
  });
  return norms;
}

// sum((x - x_zero) * (w - w_zero)) = sum(x * w) - x_zero * sum(w - w_zero) - w_zero * sum(x)
void IntegerLayer::run(const Call& call, MatmulArgs args, const Tensor& row_scales,
                       const std::vector<int32_t>& row_zeros, const Tensor& result, const Dims& order) const {
  if (args.rows == 0) return;
  simd::DotParams params = params_;
  args.c = reinterpret_cast<float*>(result.bytes);
  args.c_stride = columns_;
  args.c_element_size = get_element_size(result.dtype);
  args.group_stride = segment_size_ * element_size_;

  std::vector<int32_t> column_offsets = integer_bias_;
  if (row_zeros.size() > 1)
    params.corrections[0] = {row_zeros.data(), column_sums_.data()};
  else
    for (int64_t column = 0, zero = row_zeros.at(0); column < columns_; ++column)
      column_offsets[column] -= zero * column_sums_[column];
  params.column_offsets = column_offsets.data();

  std::vector<float> scales = scales_, bias = bias_;
  if (row_scales) {
    const bool per_row = row_scales.size() > 1;
    const float x_scale = per_row ? 1 : *row_scales.data<float>();
    for (float& scale : scales) scale *= x_scale;
    if (params.quantize_output && post_ops_.empty())
      for (int64_t column = 0; column < columns_; ++column) {
        scales[column] /= y_scale_;
        bias[column] /= y_scale_;
      }
    params.scales = scales.data();
    params.bias = bias.data();
    params.row_scales = per_row ? row_scales.data<float>() : nullptr;
  }
  const BoundPostOps bound = post_ops_.bind(result.dims, call, order);
  if (params.quantize_output)
    params.post_ops = bound.list();
  else
    args.epilogue = Epilogue(bound.list());
  const Tensor residual = call.has(3) ? to_dense(call.input(3).broadcast_to(result.dims).transposed(order)) : Tensor();
  if (residual) params.residual = residual.data<uint8_t>();
  const std::vector<int32_t> sums = zero_points_.empty() ? std::vector<int32_t>() : compute_row_sums(args);
  if (!zero_points_.empty()) params.corrections[1] = {sums.data(), zero_points_.data(), args.rows};
  // With a larger zero point, the norms exceed their limits.
  constexpr int32_t kMaxChainZeroPoint = 32;
  const Tensor chain_norms = row_zeros[0] <= kMaxChainZeroPoint ? compute_chain_norms(args) : Tensor();
  if (chain_norms) {
    params.chain_norms = chain_norms.data<int32_t>();
    params.chain_origin = static_cast<const uint8_t*>(args.a);
  }
  matrix_->multiply(args, params);
}

}  // namespace opweld
