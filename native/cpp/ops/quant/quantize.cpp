#include "ops/quant/quantize.h"

#include <cmath>
#include <limits>
#include <mutex>

#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "ukernels/quantize.h"

namespace opweld {
namespace {

// Reshapes a scale or zero point to broadcast against x.
Tensor align_to_axis(const Tensor& parameter, const Tensor& x, int64_t signed_axis) {
  if (parameter.size() == 1) return reshape_tensor(parameter, {});
  const int axis = normalize_axis(signed_axis, x.rank());
  check(parameter.dims == Dims{x.dims[axis]}, "expected scales and zero points of shape ", Dims{x.dims[axis]},
        " for axis ", axis, " of the shape ", x.dims, "; got ", parameter.dims);
  return reshape_tensor(parameter, parameter.dims + Dims::filled(x.rank() - axis - 1, 1));
}

// Calls convert(target, source, count, quantization) on contiguous ranges.
template <class Convert>
KernelPtr make_linear_kernel(const Attributes& attributes, DType output_type, Convert convert) {
  return make_function_kernel(Layout::strided, Layout::strided, [=, axis = attributes.integer("axis", 1)](Call& call) {
    const Tensor& x = call.input(0);
    const bool dequantizes = output_type == DType::f32;
    const DType type = dequantizes ? x.dtype : output_type, real_type = dequantizes ? output_type : x.dtype;
    const bool is_signed = type == DType::i8 || type == DType::i16;
    check(real_type == DType::f32 && (is_signed || type == DType::u8 || type == DType::u16),
          "expected a conversion between float32 and 8-bit or 16-bit integers; got ", x.dtype, " to ", output_type);
    const Tensor scale = align_to_axis(call.input(1), x, axis);
    check(scale.dtype == DType::f32, "expected a float32 scale; got ", scale.dtype);
    check(!call.has(2) || call.input(2).dtype == type, "expected a zero point of ", type, "; got ",
          call.optional(2).dtype);
    const Tensor zero =
        call.has(2) ? cast(align_to_axis(call.input(2), x, axis), DType::f32) : Tensor::zeros(DType::f32, scale.dims);
    const int64_t target_size = get_element_size(output_type), source_size = get_element_size(x.dtype);
    call.output() = map_tensors(output_type, {&x, &scale, &zero}, 1, [&](const Tile& tile) {
      const TileView &target = tile.views[0], &source = tile.views[1];
      const TileView &scales = tile.views[2], &zeros = tile.views[3];
      const bool is_contiguous = target.column_stride == 1 && source.column_stride == 1 &&
                                 scales.column_stride == zeros.column_stride &&
                                 (scales.column_stride == 0 || scales.column_stride == 1);
      const int64_t count = is_contiguous ? tile.columns : 1;
      for (int64_t row = 0; row < tile.rows; ++row)
        for (int64_t column = 0; column < tile.columns; column += count)
          convert(target.bytes + (row * target.row_stride + column * target.column_stride) * target_size,
                  source.bytes + (row * source.row_stride + column * source.column_stride) * source_size, count,
                  {scales.row<float>(row) + column * scales.column_stride,
                   zeros.row<float>(row) + column * zeros.column_stride, scales.column_stride != 0, is_signed,
                   get_element_size(type)});
    });
  });
}

// For uint8.
struct DynamicQuantization {
  float scale, zero;
};

DynamicQuantization choose_quantization(const simd::Range& range) {
  const float scale = range.low == range.high ? 1 : (range.high - range.low) / 255;
  const float zero = std::nearbyint(-range.low / scale);
  return {scale, zero > 0 ? std::min(zero, 255.0f) : 0};
}

// Quantizes `count` floats to their own range, which it returns.
simd::Range quantize_dynamically(uint8_t* target, const float* source, int64_t count) {
  simd::Range range;
  std::mutex mutex;
  parallel_for(count, count / 2, [&](int64_t begin, int64_t end) {
    simd::Range local_range;
    OPWELD_SIMD(update_range)(local_range, source + begin, end - begin);
    std::unique_lock lock(mutex, std::defer_lock);
    if (end - begin < count) lock.lock();
    range = {std::min(range.low, local_range.low), std::max(range.high, local_range.high),
             range.has_nan || local_range.has_nan};
  });
  parallel_for(count, count / 2, [&, quantization = choose_quantization(range)](int64_t begin, int64_t end) {
    OPWELD_SIMD(quantize_row)(target + begin, source + begin, end - begin,
                              {&quantization.scale, &quantization.zero, false});
  });
  return range;
}

}  // namespace

KernelPtr make_quantize(const Attributes& attributes) {
  const auto convert = [](char* target, const char* source, int64_t count, const simd::Quantization& quantization) {
    OPWELD_SIMD(quantize_row)(target, reinterpret_cast<const float*>(source), count, quantization);
  };
  return make_linear_kernel(attributes, parse_dtype(attributes["to"].text()), convert);
}

KernelPtr make_dequantize(const Attributes& attributes) {
  const auto convert = [](char* target, const char* source, int64_t count, const simd::Quantization& quantization) {
    OPWELD_SIMD(dequantize_row)(reinterpret_cast<float*>(target), source, count, quantization);
  };
  return make_linear_kernel(attributes, DType::f32, convert);
}

KernelPtr make_dynamic_quantize(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::strided, [](Call& call) {
    const Tensor x = call.input(0).is_compact() ? call.input(0) : to_dense(call.input(0));
    const Tensor result = Tensor::allocate_in_order(DType::u8, x.dims, x.memory_order());
    const DynamicQuantization quantization =
        choose_quantization(quantize_dynamically(result.data<uint8_t>(), x.data<float>(), x.size()));
    const Tensor scale = Tensor::empty(DType::f32, {}), zero = Tensor::empty(DType::u8, {});
    *scale.data<float>() = quantization.scale;
    *zero.data<uint8_t>() = quantization.zero;
    const Tensor outputs[] = {result, scale, zero};
    std::copy_n(outputs, std::min(call.outputs.size(), std::size(outputs)), call.outputs.begin());
  });
}

KernelPtr make_quantize_rows(const Attributes& attributes) {
  return make_function_kernel(
      Layout::strided, Layout::strided, [row_axes = attributes["row_axes"].integer()](Call& call) {
        Tensor x = call.input(0);
        check(row_axes >= 0 && row_axes < x.rank(), "expected row_axes in [0, ", x.rank(), ") for the shape ", x.dims,
              "; got ", row_axes);
        if (!x.is_compact() || x.memory_order().slice(0, row_axes) != make_identity_order(row_axes)) x = to_dense(x);
        const Dims parameter_shape = x.dims.slice(0, row_axes) + Dims::filled(x.rank() - row_axes, 1);
        const int64_t row_size = x.dims.slice(row_axes, x.rank()).product();
        call.outputs = {Tensor::allocate_in_order(DType::u8, x.dims, x.memory_order()),
                        Tensor::empty(DType::f32, parameter_shape), Tensor::empty(DType::u8, parameter_shape)};
        parallel_for(parameter_shape.product(), x.size(), [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const simd::Range range = quantize_dynamically(call.outputs[0].data<uint8_t>() + row * row_size,
                                                           x.data<float>() + row * row_size, row_size);
            const DynamicQuantization quantization = choose_quantization(range);
            const bool is_finite = !range.has_nan && std::isfinite(quantization.scale);
            call.outputs[1].data<float>()[row] =
                is_finite ? quantization.scale : std::numeric_limits<float>::quiet_NaN();
            call.outputs[2].data<uint8_t>()[row] = quantization.zero;
          }
        });
      });
}

static const KernelFactory families[] = {{"quantize", make_quantize},
                                         {"dequantize", make_dequantize},
                                         {"dynamic_quantize", make_dynamic_quantize},
                                         {"quantize_rows", make_quantize_rows}};

}  // namespace opweld
