#include "ops/conv/pool.h"

#include <limits>
#include <utility>

#include "ops/conv/window.h"
#include "runtime/copy.h"
#include "runtime/range.h"
#include "runtime/scratch.h"
#include "runtime/tuning.h"
#include "ukernels/pool.h"
#include "ukernels/rows.h"

namespace opweld {
namespace {

constexpr int64_t kMinVectorChannels = 8;  // fewer channels underuse a vector
constexpr int64_t kMinVectorWidth = 16;    // rows of this many pixels fill the vectors

// The taps of one window along one axis that are inside the input, and their count including the padding.
struct Taps {
  int64_t first_position, count, padded_count;

  Taps(const WindowGeometry& geometry, int axis, int64_t output) {
    const int64_t start = output * geometry.strides[axis] - geometry.pad_begin[axis],
                  dilation = geometry.dilations[axis];
    const auto count_taps_before = [&](int64_t limit) {
      return std::clamp<int64_t>(divide_up(limit - start, dilation), 0, geometry.kernel[axis]);
    };
    first_position = start + count_taps_before(0) * dilation;
    count = count_taps_before(geometry.input[axis]) - count_taps_before(0);
    padded_count = count_taps_before(geometry.input[axis] + geometry.pad_end[axis]);
  }
};

// Offsets into an image whose pixels have `channels` adjacent elements.
using Offsets = std::vector<int64_t>;

// Replaces each offset with one per tap along another axis, whose pixels are `stride` apart.
void expand_offsets(Offsets& offsets, const Taps& taps, int64_t dilation, int64_t stride) {
  const size_t old_size = offsets.size();
  offsets.resize(old_size * taps.count);
  for (int64_t tap = taps.count - 1; tap >= 0; --tap)
    for (size_t index = 0; index < old_size; ++index)
      offsets[tap * old_size + index] = offsets[index] + (taps.first_position + tap * dilation) * stride;
}

// The windows on one image, which all images share. Rows run along the last axis.
struct Windows {
  // The rows of the input that one row of the result reads: `count` items of `offsets`, ascending.
  struct Rows {
    int64_t first, count;
    double padded_count;
  };
  // Consecutive windows of a row that differ only in their start.
  struct Segment {
    int64_t column, count;
    Taps taps;
  };

  Offsets offsets;
  std::vector<Rows> rows;
  std::vector<Segment> segments;
  int64_t image_size;

  Windows(const WindowGeometry& geometry, int64_t channels) : image_size(geometry.input.product() * channels) {
    const int last = geometry.input.size() - 1;
    Offsets row_offsets;
    for (int64_t row = 0, count = geometry.output.slice(0, last).product(); row < count; ++row) {
      row_offsets.assign(1, 0);
      double padded_count = 1;
      int64_t remainder = row, stride = channels * geometry.input[last];
      for (int axis = last - 1; axis >= 0; remainder /= geometry.output[axis], stride *= geometry.input[axis--]) {
        const Taps taps(geometry, axis, remainder % geometry.output[axis]);
        expand_offsets(row_offsets, taps, geometry.dilations[axis], stride);
        padded_count *= taps.padded_count;
      }
      rows.push_back({int64_t(offsets.size()), int64_t(row_offsets.size()), padded_count});
      offsets.insert(offsets.end(), row_offsets.begin(), row_offsets.end());
    }
    for (int64_t column = 0, columns = geometry.output[last]; column < columns; column += segments.back().count) {
      const Taps taps(geometry, last, column);
      const int64_t slack = geometry.input[last] - geometry.get_dilated_size(last) - taps.first_position;
      const bool is_interior = taps.count == geometry.kernel[last];
      segments.push_back(
          {column, is_interior ? std::min(slack / geometry.strides[last] + 1, columns - column) : 1, taps});
    }
  }

  // Calls visit(row, its image's offset, its Rows) for output rows, which are numbered through all images.
  template <class Visit>
  void for_each_row(int64_t begin, int64_t end, Visit visit) const {
    int64_t image_start = begin / rows.size() * image_size;
    for (size_t image_row = begin % rows.size(); begin < end; ++begin) {
      visit(begin, image_start, rows[image_row]);
      if (++image_row == rows.size()) {
        image_row = 0;
        image_start += image_size;
      }
    }
  }
};

// One request. A dense tensor counts as one with a single channel and more images.
struct Pooling {
  Tensor result, x;
  const WindowGeometry& geometry;
  int64_t channels;
  simd::PixelFold fold;
  bool count_include_pad;
  Windows windows{geometry, channels};

  float get_divisor(const Windows::Rows& rows, const Taps& taps) const {
    if (fold != simd::PixelFold::sum) return 1;
    return std::max(count_include_pad ? rows.padded_count * taps.padded_count : rows.count * taps.count, 1.0);
  }

  // Vectorizes over a pixel's channels. Output pixels are numbered through all images.
  void pool_pixels(int64_t begin, int64_t end) const {
    const int64_t width = get_element_size(x.dtype), columns = geometry.output.back();
    const int64_t source_stride = geometry.strides.back() * channels;
    Offsets offsets;
    const auto pool_row = [&](int64_t row, int64_t image_start, const Windows::Rows& rows) {
      for (const Windows::Segment& segment : windows.segments) {
        const int64_t start = row * columns + segment.column;
        const Range pixels{std::max(start, begin), std::min(start + segment.count, end)};
        if (pixels.size() <= 0) continue;
        offsets.assign(windows.offsets.begin() + rows.first, windows.offsets.begin() + rows.first + rows.count);
        expand_offsets(offsets, segment.taps, geometry.dilations.back(), channels);
        OPWELD_SIMD(fold_pixels)({fold, result.bytes + pixels.first * channels * width,
                                  x.bytes + (image_start + (pixels.first - start) * source_stride) * width,
                                  offsets.data(), int64_t(offsets.size()), channels, pixels.size(), source_stride,
                                  get_divisor(rows, segment.taps)});
      }
    };
    windows.for_each_row(begin / columns, divide_up(end, columns), pool_row);
  }

  // Vectorizes over adjacent pixels: each output row's input rows are reduced to one padded line, which is then reduced
  // horizontally.
  void pool_lines(int64_t begin, int64_t end) const {
    const int last = geometry.input.size() - 1;
    const int64_t width = get_element_size(x.dtype), columns = geometry.output[last], stride = geometry.strides[last];
    const int64_t row_size = columns * channels,
                  input_extent = (columns - 1) * stride + geometry.get_dilated_size(last);
    const int64_t line_size =
        round_up(std::max(geometry.pad_begin[last] + geometry.input[last], input_extent) * channels, 16);
    const int64_t block = std::max<int64_t>(get_tuning_config().pool_block_elements / line_size, 1);
    const Scratch scratch(block * line_size + 2 * kMinVectorWidth), divisors(row_size);
    char* const lines = reinterpret_cast<char*>(scratch.data());
    const auto fold_pixels = OPWELD_SIMD(fold_pixels);
    fold_pixels(
        {fold, lines, lines, nullptr, 0, block * line_size + 2 * kMinVectorWidth, 1});  // no taps: the neutral value
    Offsets tap_offsets(geometry.kernel[last]);
    const int64_t taps = tap_offsets.size();
    for (int64_t tap = 0; tap < taps; ++tap) tap_offsets[tap] = tap * geometry.dilations[last] * channels;
    const auto divide_row = OPWELD_SIMD(divide_row);
    std::pair<int64_t, double> cached_counts{0, -1};
    for (int64_t first = begin; first < end; first += block) {
      const int64_t count = std::min(block, end - first);
      windows.for_each_row(first, first + count, [&](int64_t row, int64_t image_start, const Windows::Rows& rows) {
        fold_pixels({fold, lines + ((row - first) * line_size + geometry.pad_begin[last] * channels) * width,
                     x.bytes + image_start * width, windows.offsets.data() + rows.first, rows.count,
                     geometry.input[last] * channels, 1});
      });
      char* const target = result.bytes + first * row_size * width;
      if (stride == 1 || (stride == 2 && channels == 1 && width == sizeof(float)))
        fold_pixels({fold, target, lines, tap_offsets.data(), taps, row_size, count, line_size, 1, stride == 2});
      else
        for (int64_t line = 0; line < count; ++line)
          fold_pixels({fold, target + line * row_size * width, lines + line * line_size * width, tap_offsets.data(),
                       taps, channels, columns, stride * channels});
      if (fold != simd::PixelFold::sum) continue;
      windows.for_each_row(first, first + count, [&](int64_t row, int64_t, const Windows::Rows& rows) {
        if (const std::pair counts(rows.count, rows.padded_count); std::exchange(cached_counts, counts) != counts)
          for (const Windows::Segment& segment : windows.segments)
            std::fill_n(divisors.data() + segment.column * channels, segment.count * channels,
                        get_divisor(rows, segment.taps));
        divide_row(result.data<float>() + row * row_size, divisors.data(), row_size);
      });
    }
  }
};

Tensor run_pooling(const Tensor& input, const WindowGeometry& geometry, simd::PixelFold fold, bool count_include_pad) {
  const int last = geometry.input.size() - 1;
  const int64_t length = geometry.input[last], stride = geometry.strides[last];
  const bool fills_lanes = length >= kMinVectorWidth && stride <= (input.dtype == DType::f32 ? 2 : 1);
  const bool has_few_channels = input.dims[1] < kMinVectorChannels,
             planar = input.is_dense() && (has_few_channels || fills_lanes);
  const bool use_lines =
      (has_few_channels || planar) && geometry.pad_begin[last] + geometry.pad_end[last] <= 2 * length;
  const Dims shape = input.dims.slice(0, 2) + geometry.output;
  const Tensor result = planar ? Tensor::empty(input.dtype, shape) : allocate_channels_last(input.dtype, shape);
  if (result.size() == 0) return result;
  const Pooling pooling{
      result, planar ? input : to_channels_last(input), geometry, planar ? 1 : input.dims[1], fold, count_include_pad};
  parallel_for(result.size() / pooling.channels / (use_lines ? shape.back() : 1), input.size() + result.size(),
               [&](int64_t begin, int64_t end) {
                 use_lines ? pooling.pool_lines(begin, end) : pooling.pool_pixels(begin, end);
               });
  return result;
}

// MaxPool with its second output: the index in the dense x of each window's first maximum.
template <class T>
void pool_with_indices(Call& call, const Tensor& x, const WindowGeometry& geometry, bool column_major) {
  const Dims shape = x.dims.slice(0, 2) + geometry.output;
  const Tensor& values = call.outputs.at(0) = Tensor::empty(x.dtype, shape);
  const Tensor& indices = call.outputs.at(1) = Tensor::empty(DType::i64, shape);
  if (indices.size() == 0) return;
  const auto to_column_major = [&](int64_t offset) {
    int64_t index = 0;
    for (int axis = geometry.input.size() - 1; axis >= 0; offset /= geometry.input[axis--])
      index = index * geometry.input[axis] + offset % geometry.input[axis];
    return index;
  };
  const Windows windows(geometry, 1);
  const int64_t columns = shape.back(), stride = geometry.strides.back(), dilation = geometry.dilations.back();
  parallel_for(indices.size() / columns, 4 * x.size(), [&](int64_t begin, int64_t end) {
    windows.for_each_row(begin, end, [&](int64_t row, int64_t image_start, const Windows::Rows& rows) {
      const T* image = x.data<T>() + image_start;
      T* value = values.data<T>() + row * columns;
      int64_t* index = indices.data<int64_t>() + row * columns;
      const int64_t *const first_line = windows.offsets.data() + rows.first, *const end_line = first_line + rows.count;
      for (const auto [column, count, taps] : windows.segments)
        for (int64_t start = taps.first_position, remaining = count; remaining > 0; --remaining, start += stride) {
          int64_t best = rows.count && taps.count ? *first_line + start : -1;
          T max_value = best < 0 ? std::numeric_limits<T>::lowest() : image[best];
          for (const int64_t* line = first_line; line < end_line; ++line)
            for (int64_t position = *line + start, tap = 0; tap < taps.count; ++tap, position += dilation) {
              best ^= (best ^ position) & -int64_t{image[position] > max_value};  // no branch to mispredict
              max_value = image[position] > max_value ? image[position] : max_value;
            }
          *value++ = max_value;
          *index++ = best < 0 ? -1 : image_start + (column_major ? to_column_major(best) : best);
        }
    });
  });
}

}  // namespace

KernelPtr make_pool(const Attributes& attributes) {
  const bool is_average = attributes["op"].text() == "AveragePool";
  const bool count_include_pad = attributes.integer("count_include_pad", 0);
  const bool has_indices = attributes.integer("indexes", 0), column_major = attributes.integer("storage_order", 0);
  const Dims kernel = attributes.dims("kernel_shape");
  return make_function_kernel(Layout::strided, Layout::dense, [=, window = Window(attributes)](Call& call) {
    const Tensor& x = call.input(0);
    const WindowGeometry geometry = window.get_pool_geometry(x.dims, kernel);
    if (has_indices || (!is_average && x.dtype == DType::f64)) {
      call.outputs.resize(2);
      return dispatch_type<float, double, uint8_t, int8_t>(
          x.dtype, [&](auto zero) { pool_with_indices<decltype(zero)>(call, to_dense(x), geometry, column_major); });
    }
    simd::PixelFold fold = is_average ? simd::PixelFold::sum : simd::PixelFold::max;
    if (!is_average && get_element_size(x.dtype) == 1)
      fold = x.dtype == DType::i8 ? simd::PixelFold::max_int8 : simd::PixelFold::max_uint8;
    else
      x.data<float>();
    call.output() = run_pooling(x, geometry, fold, count_include_pad);
  });
}

KernelPtr make_max_unpool(const Attributes& attributes) {
  const Dims kernel = attributes.dims("kernel_shape");
  return make_function_kernel(Layout::dense, Layout::dense, [=, window = Window(attributes)](Call& call) {
    const Tensor &x = call.input(0), &indices = call.input(1);
    check(indices.dims == x.dims, "expected indices of x's shape ", x.dims, "; got ", indices.dims);
    const Dims shape = call.has(2) ? call.input(2).to_dims()
                                   : x.dims.slice(0, 2) + window.get_transposed_geometry(x.dims, kernel).output;
    check(shape.size() == x.rank(), "expected an output_shape of rank ", x.rank(), "; got ", shape);
    const Tensor& result = call.output() =
        copy_to_dense(Tensor::zeros(x.dtype, {}).broadcast_to(shape));  // in parallel
    dispatch_element_size(x.dtype, [&](auto zero) {
      using T = decltype(zero);
      T *const target = reinterpret_cast<T*>(result.bytes), *const source = reinterpret_cast<T*>(x.bytes);
      const int64_t *index = indices.data<int64_t>(), size = result.size();
      for (int64_t position = 0, count = x.size(); position < count; ++position) {
        if (index[position] < 0 || index[position] >= size)
          fail("index ", index[position], " is out of range for the shape ", shape);
        target[index[position]] = source[position];
      }
    });
  });
}

static const KernelFactory families[] = {{"pool", make_pool}, {"max_unpool", make_max_unpool}};

}  // namespace opweld
