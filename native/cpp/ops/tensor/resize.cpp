#include "ops/tensor/resize.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "ops/tensor/elementwise.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "runtime/scratch.h"
#include "ukernels/taps.h"

namespace opweld {
namespace {

using Axis = Resampling::Axis;
using Mode = Resampling::Mode;

// `samples` has one entry per axis of the dense `x`, which is empty if the axis is not resized.
Tensor gather_nearest(const Tensor& x, const Dims& shape, const std::vector<Samples>& samples) {
  const Tensor result = Tensor::empty(x.dtype, shape);
  int last = x.rank() - 1;
  while (samples[last].indices.empty()) --last;
  const int64_t inner = shape.slice(last + 1, x.rank()).product(), columns = shape[last];
  const Dims strides = compute_dense_strides(x.dims);
  const int64_t* const indices = samples[last].indices.data();
  dispatch_element_size(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(shape.slice(0, last).product(), result.size(), [&](int64_t begin, int64_t end) {
      const T* previous = nullptr;
      Dims position = shape;
      for (int64_t axis = last - 1, remainder = begin; axis >= 0; remainder /= shape[axis--])
        position[axis] = remainder % shape[axis];
      for (int64_t row = begin; row < end; ++row) {
        const T* input_row = reinterpret_cast<const T*>(x.bytes);
        for (int axis = 0; axis < last; ++axis)
          input_row +=
              (samples[axis].indices.empty() ? position[axis] : samples[axis].indices[position[axis]]) * strides[axis];
        for (int axis = last - 1; axis >= 0 && ++position[axis] == shape[axis]; --axis) position[axis] = 0;
        T* output_row = reinterpret_cast<T*>(result.bytes) + row * columns * inner;
        if (input_row == previous)
          std::memcpy(output_row, output_row - columns * inner, columns * inner * sizeof(T));
        else if (inner == 1)
          for (int64_t column = 0; column < columns; ++column) output_row[column] = input_row[indices[column]];
        else
          for (int64_t column = 0; column < columns; ++column)
            std::memcpy(output_row + column * inner, input_row + indices[column] * inner, inner * sizeof(T));
        previous = input_row;
      }
    });
  });
  return result;
}

// Resamples tiles of lines in transposed form, where each tap is a contiguous load and not a gather.
void interpolate_transposed(const simd::Interpolation& table, float* target, const float* source, int64_t line_count) {
  constexpr int64_t kTileLines = 32;
  const int64_t input_width = table.length * table.inner, output_width = table.size * table.inner;
  const auto view = [](const float* data, int64_t row_stride, int64_t column_stride) {
    return TileView{reinterpret_cast<char*>(const_cast<float*>(data)), row_stride, column_stride};
  };
  const int64_t work = line_count * (input_width + output_width * table.count / 4);
  parallel_for(divide_up(line_count, kTileLines), work, [&](int64_t begin, int64_t end) {
    const Scratch input(input_width * std::min(kTileLines, line_count)),
        output(output_width * std::min(kTileLines, line_count));
    for (int64_t first = begin * kTileLines; first < end * kTileLines; first += kTileLines) {
      const int64_t lines = std::min(kTileLines, line_count - first);
      simd::Interpolation transposed = table;
      transposed.inner *= lines;
      copy_tile(DType::f32, view(input.data(), lines, 1), view(source + first * input_width, 1, input_width),
                input_width, lines);
      OPWELD_SIMD(resample_rows)(transposed, output.data(), input.data(), 0, table.size);
      copy_tile(DType::f32, view(target + first * output_width, output_width, 1), view(output.data(), 1, lines), lines,
                output_width);
    }
  });
}

Tensor interpolate_axis(const Tensor& x, int axis, int64_t size, const Samples& samples) {
  Dims shape = x.dims;
  shape[axis] = size;
  const Tensor result = Tensor::empty(DType::f32, shape);
  const int64_t inner = shape.slice(axis + 1, x.rank()).product(), length = x.dims[axis];
  const simd::Interpolation table{length, inner, size, samples.count, samples.indices.data(), samples.weights.data()};
  const float* const source = x.data<float>();
  float* const target = result.data<float>();
  // resample_rows needs whole vectors of `inner`, and resample_lines a tap's inputs within two vectors.
  constexpr int64_t kMinVectorLength = 8;
  const int64_t line_count = shape.slice(0, axis).product();
  const bool needs_gather = inner == 1 ? samples.count > 4 || length > 2 * size : inner < kMinVectorLength;
  if (needs_gather && line_count >= kMinVectorLength) {
    interpolate_transposed(table, target, source, line_count);
    return result;
  }
  parallel_for(result.size() / (inner == 1 ? size : inner), result.size() * samples.count / 2,
               [&](int64_t begin, int64_t end) {
                 if (inner > 1) return OPWELD_SIMD(resample_rows)(table, target, source, begin, end);
                 OPWELD_SIMD(resample_lines)(table, target + begin * size, source + begin * length, end - begin);
               });
  return result;
}

// Resizes axes `height_axis` and `height_axis + 1` of the dense `x` in one pass.
template <class T, class Sum>
Tensor resize_bilinear(const Tensor& x, int height_axis, const Samples& rows, const Samples& columns) {
  Dims shape = x.dims;
  const int64_t height = shape[height_axis] = rows.indices.size() / 2,
                width = shape[height_axis + 1] = columns.indices.size() / 2;
  const Tensor result = Tensor::empty(x.dtype, shape);
  const int64_t inner = shape.slice(height_axis + 2, x.rank()).product(), row_stride = x.dims[height_axis + 1] * inner;
  constexpr Sum kHighest = sizeof(T) == 1 ? std::numeric_limits<T>::max() : 0x1p31f - 128,
                kLowest = std::numeric_limits<T>::min();
  parallel_for(result.size() / width / inner, result.size() * 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t y = row % height * 2;
      const T* image = x.data<T>() + row / height * x.dims[height_axis] * row_stride;
      const T *upper = image + rows.indices[y] * row_stride, *lower = image + rows.indices[y + 1] * row_stride;
      const Sum top_weight = rows.weights[y], bottom_weight = rows.weights[y + 1];
      const int64_t *indices = columns.indices.data(), channels = inner;
      const float* weights = columns.weights.data();
      T* output_row = result.data<T>() + row * width * inner;
      for (int64_t column = 0, count = 2 * width; column < count; column += 2) {
        const int64_t left = indices[column] * channels, right = indices[column + 1] * channels;
        const Sum a = weights[column] * top_weight, b = weights[column + 1] * top_weight,
                  c = weights[column] * bottom_weight, d = weights[column + 1] * bottom_weight;
        for (int64_t channel = 0; channel < channels; ++channel)
          *output_row++ = std::clamp(a * upper[left + channel] + b * upper[right + channel] +
                                         c * lower[left + channel] + d * lower[right + channel],
                                     kLowest, kHighest);
      }
    }
  });
  return result;
}

// Rounds half up and saturates to the range of `dtype`. The result is float32.
Tensor round_and_saturate(DType dtype, const Tensor& x) {
  using Kind = simd::MapKind;
  const float low = dtype == DType::u8 ? 0 : dtype == DType::i8 ? INT8_MIN : -0x1p31f;
  const float high = dtype == DType::u8 ? UINT8_MAX : dtype == DType::i8 ? INT8_MAX : 0x1p31f - 128;
  return run_program({{{Kind::linear, 1, 0.5f}, 0, 0}, {{Kind::floor}, 1, 1}, {{Kind::clip, low, high}, 2, 2}}, {&x});
}

class Resize : public Kernel {
 public:
  explicit Resize(const Attributes& attributes)
      : resampling_(attributes), extrapolation_value_(attributes.real("extrapolation_value", 0)) {}

  Layout accepts(int input) const override { return input == 0 ? Layout::strided : Layout::dense; }

  void run(Call& call) const override {
    const std::vector<Axis> axes = resampling_.resolve_axes(call);
    const Dims order = call.input(0).memory_order();
    Tensor x = to_dense(call.input(0).transposed(order));
    Dims shape, inverse = order;
    for (int position = 0; position < x.rank(); ++position) {
      shape.push_back(axes[order[position]].output_size);
      inverse[order[position]] = position;
    }
    if (shape.product() == 0) {
      call.output() = Tensor::empty(x.dtype, shape.permuted(inverse));
      return;
    }
    check(x.size() > 0, "an empty tensor cannot be resized to ", shape.permuted(inverse));
    allocate(shape.product());  // throws for an excessive size before the sample tables are built
    const DType dtype = x.dtype;
    const bool is_integer = resampling_.mode != Mode::nearest && dtype != DType::f32;
    if (is_integer && (call.output() = resize_integer_image(call.input(0), axes))) return;
    if (is_integer) x = cast(x, DType::f32);
    std::vector<Samples> samples(x.rank());
    bool is_any_resized = false;
    // Shrinking axes go first, outermost first, as their taps are contiguous rows. Antialiased integers, which are
    // rounded after each axis, use Pillow's order.
    Dims positions;
    for (int position = x.rank() - 1; position >= 0; --position) positions.push_back(position);
    if (!(is_integer && resampling_.antialiases)) {
      const auto is_shrunk = [&](int64_t position) { return shape[position] < x.dims[position]; };
      std::reverse(positions.begin(), std::stable_partition(positions.begin(), positions.end(), is_shrunk));
    }
    for (const int position : positions) {
      const Axis& axis = axes[order[position]];
      if (!axis.is_resized()) continue;
      is_any_resized = true;
      samples[position] = resampling_.compute_samples(axis);
      if (resampling_.mode != Mode::nearest) x = interpolate_axis(x, position, axis.output_size, samples[position]);
      if (is_integer && resampling_.antialiases) x = round_and_saturate(dtype, x);  // after each axis, as Pillow does
    }
    if (is_integer) x = cast(round_and_saturate(dtype, x), dtype);
    if (is_any_resized && resampling_.mode == Mode::nearest) x = gather_nearest(x, shape, samples);
    call.output() = x.transposed(inverse);
    if (is_any_resized && resampling_.crops()) fill_extrapolated(call.output(), axes);
  }

 private:
  // ONNX does not specify integer rounding. Bilinear results are truncated exactly as in ONNX Runtime, which uses
  // 10-bit weights for channels-last bytes. Returns a null tensor for other modes.
  Tensor resize_integer_image(const Tensor& input, const std::vector<Axis>& axes) const {
    const int rank = input.rank();
    const bool is_channels_last = rank == 4 && axes[1].is_resized();
    const int height_axis = rank - 2 - is_channels_last, width_axis = height_axis + 1;
    bool is_supported =
        height_axis >= 0 && resampling_.mode == Mode::linear && !resampling_.antialiases && !resampling_.crops();
    for (int axis = 0; axis < rank; ++axis)
      is_supported &= axis == height_axis || axis == width_axis || !axes[axis].is_resized();
    if (!is_supported) return {};
    const float denominator = is_channels_last && get_element_size(input.dtype) == 1 ? 1024 : 0;
    Tensor result;
    dispatch_type<uint8_t, int8_t, int32_t>(input.dtype, [&](auto zero) {
      using T = decltype(zero);
      const Samples rows = resampling_.compute_linear_samples(axes[height_axis], denominator),
                    columns = resampling_.compute_linear_samples(axes[width_axis], denominator);
      result = denominator > 0 ? resize_bilinear<T, double>(to_dense(input), height_axis, rows, columns)
                               : resize_bilinear<T, float>(to_dense(input), height_axis, rows, columns);
    });
    return result;
  }

  void fill_extrapolated(const Tensor& result, const std::vector<Axis>& axes) const {
    const Tensor value = Tensor::empty(DType::f32, {});
    *value.data<float>() = extrapolation_value_;
    for (int index = 0; index < result.rank(); ++index)
      for (int64_t position = 0; position < axes[index].output_size; ++position)
        if (const float source = resampling_.map_coordinate(axes[index], position);
            source < 0 || source > axes[index].input_size - 1)
          copy_into(result.sliced(index, position, 1), value);
  }

  Resampling resampling_;
  float extrapolation_value_;
};

}  // namespace

KernelPtr make_resize(const Attributes& attributes) { return std::make_shared<Resize>(attributes); }

static const KernelFactory factory("resize", make_resize);

}  // namespace opweld
