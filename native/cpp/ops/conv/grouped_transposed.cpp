#include "ops/conv/grouped_transposed.h"

#include "runtime/copy.h"
#include "ukernels/transposed_taps.h"

namespace opweld {
namespace {

using Taps = std::vector<simd::TransposedTap>;  // offsets in pixels and in taps, until they are scaled for a call

constexpr int64_t kMaxSegmentPixels = 96;  // so that a long row is shared among threads, and its input stays in cache
constexpr int64_t kMaxProductGrowth = 4;   // of multiply_planes' result over its input
constexpr float kZeros[kMaxSegmentPixels] = {}, kOne = 1;

// The taps that reach the output position `position` along `axis`.
Taps find_taps(const WindowGeometry& geometry, int axis, int64_t position) {
  const int64_t stride = geometry.strides[axis], dilation = geometry.dilations[axis];
  const int64_t padded = position + geometry.pad_begin[axis];
  Taps taps;
  for (int64_t tap = 0; tap < geometry.kernel[axis]; ++tap)
    if (const int64_t distance = padded - tap * dilation;
        distance >= 0 && distance % stride == 0 && distance / stride < geometry.input[axis])
      taps.push_back({distance / stride, tap});
  return taps;
}

// Output columns that are one stride apart, and read the same taps.
struct ColumnSegment {
  int64_t first_column, count;
  Taps taps;
};

// Splits an output row into segments, in the order of their first columns.
std::vector<ColumnSegment> split_row(const WindowGeometry& geometry) {
  const int axis = geometry.input.size() - 1;
  const int64_t stride = geometry.strides[axis], width = geometry.output[axis];
  std::vector<ColumnSegment> segments;
  for (int64_t phase = 0; phase < std::min(stride, width); ++phase)
    for (int64_t column = phase; column < width; column += segments.back().count * stride) {
      // A segment ends where a tap of this phase enters or leaves the input.
      int64_t count = std::min(divide_up(width - column, stride), kMaxSegmentPixels);
      for (int64_t tap = 0; tap < geometry.kernel[axis]; ++tap)
        if (const int64_t distance = column + geometry.pad_begin[axis] - tap * geometry.dilations[axis];
            distance % stride == 0 && distance / stride < geometry.input[axis])
          count = std::min(count, (distance < 0 ? 0 : geometry.input[axis]) - distance / stride);
      segments.push_back({column, count, find_taps(geometry, axis, column)});
    }
  std::sort(segments.begin(), segments.end(),
            [](const ColumnSegment& a, const ColumnSegment& b) { return a.first_column < b.first_column; });
  return segments;
}

// Sets `result` to all pairs of a tap of the outer axes and a tap of the next axis.
void combine_taps(Taps& result, const Taps& outer, const Taps& inner, int64_t input_size, int64_t kernel_size) {
  result.clear();
  for (const simd::TransposedTap& a : outer)
    for (const simd::TransposedTap& b : inner)
      result.push_back({a.input_offset * input_size + b.input_offset, a.weight_offset * kernel_size + b.weight_offset});
}

// The taps along all axes but the last, for one output row of an image.
Taps find_row_taps(const WindowGeometry& geometry, int64_t row) {
  const int last = geometry.input.size() - 1;
  int64_t row_count = geometry.output.slice(0, last).product();
  Taps taps{{0, 0}}, combined;
  for (int axis = 0; axis < last; ++axis) {
    row_count /= geometry.output[axis];
    combine_taps(combined, taps, find_taps(geometry, axis, row / row_count % geometry.output[axis]),
                 geometry.input[axis], geometry.kernel[axis]);
    taps.swap(combined);
  }
  return taps;
}

// Calls visit(image, first output pixel, pixel count, taps) in parallel for each segment of each output row. The taps'
// offsets count the pixels of one input image, and the taps of the kernel. `visit` may change them.
template <class Visit>
void for_each_segment(const WindowGeometry& geometry, int64_t batch_size, int64_t work, Visit visit) {
  const int last = geometry.input.size() - 1;
  const std::vector<ColumnSegment> segments = split_row(geometry);
  const int64_t segment_count = segments.size(), image_rows = geometry.output.slice(0, last).product();
  parallel_for(batch_size * image_rows * segment_count, work, [&](int64_t begin, int64_t end) {
    Taps row_taps, taps;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / segment_count;
      const ColumnSegment& segment = segments[task % segment_count];
      if (task == begin || task % segment_count == 0) row_taps = find_row_taps(geometry, row % image_rows);
      combine_taps(taps, row_taps, segment.taps, geometry.input[last], geometry.kernel[last]);
      visit(row / image_rows, row * geometry.output[last] + segment.first_column, segment.count, taps);
    }
  });
}

int64_t estimate_work(const WindowGeometry& geometry, const Tensor& x, const Tensor& output, int64_t group_filters) {
  return output.size() + x.size() * group_filters * geometry.kernel.product() / 8;
}

// The distance between the output pixels of a segment, in floats. A stride beyond the row could overflow.
int64_t get_output_stride(const WindowGeometry& geometry, int64_t filters) {
  return std::min(geometry.strides.back(), geometry.output.back()) * filters;
}

}  // namespace

GroupedTransposedWeights::GroupedTransposedWeights(const Tensor& weights, Lifetime lifetime)
    : groups_(weights.dims[0]),
      k_(weights.dims[1]),
      group_filters_(weights.dims[2]),
      vector_axis_(group_filters_ >= kMinVectorFilters             ? VectorAxis::group_filters
                   : groups_ * group_filters_ >= kMinVectorFilters ? VectorAxis::all_filters
                                                                   : VectorAxis::columns) {
  const Dims orders[] = {{0, 3, 1, 2}, {3, 1, 0, 2}, {0, 2, 3, 1}};
  weights_ = copy_to_dense(weights.transposed(orders[static_cast<int>(vector_axis_)]), lifetime);
}

Tensor GroupedTransposedWeights::pack_input(const Tensor& x) const {
  const Tensor pixels = to_channels_last(x).transposed(get_channels_last_order(x.rank()));
  if (vector_axis_ == VectorAxis::group_filters || k_ * group_filters_ == 1) return pixels;
  const int64_t channels = x.dims[1], pixel_count = x.size() / channels, size = channels * group_filters_;
  std::vector<int32_t> sources(size);
  for (int64_t index = 0; index < size; ++index)
    sources[index] = index / group_filters_ % groups_ * k_ + index / group_filters_ / groups_;
  const Tensor packed = Tensor::empty(DType::f32, {pixel_count, size});
  parallel_for(pixel_count, packed.size() * 2, [&](int64_t begin, int64_t end) {
    const float* input = pixels.data<float>() + begin * channels;
    for (float* target = packed.data<float>() + begin * size; begin < end; ++begin, input += channels)
      for (const int32_t source : sources) *target++ = input[source];
  });
  return packed;
}

void GroupedTransposedWeights::convolve_pixels(const WindowGeometry& geometry, const Tensor& x, const Tensor& bias,
                                               const Tensor& output) const {
  const bool is_broadcast = vector_axis_ == VectorAxis::group_filters;
  const Tensor input = pack_input(x);
  const int64_t filters = groups_ * group_filters_, pixel_size = k_ * (is_broadcast ? groups_ : filters);
  const int64_t block_count = is_broadcast ? groups_ : 1, block_filters = filters / block_count;
  const int64_t image_size = input.size() / x.dims[0], block_weights = weights_.size() / block_count;
  const auto convolve_segment = [&](int64_t image, int64_t first_pixel, int64_t pixel_count, Taps& taps) {
    for (simd::TransposedTap& tap : taps) tap = {tap.input_offset * pixel_size, tap.weight_offset * k_ * block_filters};
    for (int64_t block = 0; block < block_count; ++block)
      OPWELD_SIMD(convolve_transposed_segment)(
          {taps.data(), static_cast<int64_t>(taps.size()), pixel_count, k_, block_filters,
           input.data<float>() + image * image_size + block * k_, pixel_size, is_broadcast,
           weights_.data<float>() + block * block_weights, block_filters, bias.data<float>() + block * block_filters,
           output.data<float>() + first_pixel * filters + block * block_filters, get_output_stride(geometry, filters)});
  };
  for_each_segment(geometry, x.dims[0], estimate_work(geometry, x, output, group_filters_), convolve_segment);
}

// From here on, the microkernel's operands swap roles: a filter is its pixel, and an input plane has its filters.
Tensor GroupedTransposedWeights::multiply_planes(const Tensor& x, int64_t plane_size) const {
  const int64_t row_count = weights_.size() / groups_ / k_, chunk_count = divide_up(plane_size, kMaxSegmentPixels);
  const Tensor products = Tensor::empty(DType::f32, {x.dims[0], groups_ * row_count, plane_size});
  parallel_for(x.dims[0] * groups_ * chunk_count, products.size() * k_ / 8, [&](int64_t begin, int64_t end) {
    const simd::TransposedTap tap{0, 0};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image_group = task / chunk_count, first = task % chunk_count * kMaxSegmentPixels;
      OPWELD_SIMD(convolve_transposed_segment)(
          {&tap, 1, row_count, k_, std::min(kMaxSegmentPixels, plane_size - first),
           weights_.data<float>() + image_group % groups_ * row_count * k_, k_, true,
           x.data<float>() + image_group * k_ * plane_size + first, plane_size, kZeros,
           products.data<float>() + image_group * row_count * plane_size + first, plane_size});
    }
  });
  return products;
}

void GroupedTransposedWeights::convolve_planes(const WindowGeometry& geometry, const Tensor& x, const Tensor& bias,
                                               const Tensor& output) const {
  const int64_t filters = groups_ * group_filters_, filter_size = weights_.size() / filters;
  const int64_t plane_size = geometry.input.product(), output_stride = get_output_stride(geometry, filters);
  const int64_t kernel_size = geometry.kernel.product();
  // A short segment has too few sums to hide the latency of a long reduction, so a large k is reduced beforehand.
  const bool is_premultiplied = group_filters_ * kernel_size <= kMaxProductGrowth * k_;
  const Tensor input = is_premultiplied ? multiply_planes(to_dense(x), plane_size) : to_dense(x);
  const auto convolve_segment = [&](int64_t image, int64_t first_pixel, int64_t pixel_count, Taps& taps) {
    for (simd::TransposedTap& tap : taps)
      tap = is_premultiplied ? simd::TransposedTap{0, tap.weight_offset * plane_size + tap.input_offset}
                             : simd::TransposedTap{tap.weight_offset * k_, tap.input_offset};
    const int64_t tap_count = taps.size();
    float sums[kMinVectorFilters][kMaxSegmentPixels];
    for (int64_t filter = 0; is_premultiplied && filter < filters; ++filter)
      OPWELD_SIMD(convolve_transposed_segment)(
          {taps.data(), tap_count, 1, 1, pixel_count, &kOne, 0, true,
           input.data<float>() + (image * filters + filter) * kernel_size * plane_size, 0, kZeros, sums[filter], 0});
    for (int64_t group = 0; !is_premultiplied && group < groups_; ++group)
      OPWELD_SIMD(convolve_transposed_segment)({taps.data(), tap_count, group_filters_, k_, pixel_count,
                                                weights_.data<float>() + group * group_filters_ * filter_size,
                                                filter_size, true,
                                                input.data<float>() + (image * groups_ + group) * k_ * plane_size,
                                                plane_size, kZeros, sums[group * group_filters_], kMaxSegmentPixels});
    for (int64_t filter = 0; filter < filters; ++filter) {
      float* const target = output.data<float>() + first_pixel * filters + filter;
      const float addend = bias.data<float>()[filter];
      for (int64_t pixel = 0; pixel < pixel_count; ++pixel)
        target[pixel * output_stride] = sums[filter][pixel] + addend;
    }
  };
  for_each_segment(geometry, x.dims[0], estimate_work(geometry, x, output, group_filters_), convolve_segment);
}

void GroupedTransposedWeights::convolve(const WindowGeometry& geometry, const Tensor& x, const Tensor& bias,
                                        const Tensor& output) const {
  const Tensor dense_bias = bias ? to_dense(bias) : Tensor::zeros(DType::f32, {output.dims[1]});
  if (vector_axis_ == VectorAxis::columns) return convolve_planes(geometry, x, dense_bias, output);
  convolve_pixels(geometry, x, dense_bias, output);
}

}  // namespace opweld
