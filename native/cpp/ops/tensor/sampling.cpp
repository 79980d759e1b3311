#include "ops/tensor/sampling.h"

#include <cmath>

#include "ops/tensor/image.h"
#include "ops/tensor/resampling.h"

namespace opweld {
namespace {

constexpr int64_t kMaxSamples = 4096;  // per axis of a bin

// The input pixels of one output along one axis, with their weights.
using TapList = std::vector<simd::Tap>;

// Computes the taps of one bin. For an average, duplicate pixels of adjacent samples are merged. For a maximum they
// stay separate, and an out-of-bounds sample has pixel -1.
void sample_bin(TapList& taps, float start, float bin_size, int64_t sample_count, int64_t size, bool is_average) {
  taps.clear();
  const auto add_tap = [&](int64_t pixel, float weight) {
    if (!is_average) return taps.push_back({pixel, weight});
    for (size_t distance = 1; distance <= std::min<size_t>(taps.size(), 2); ++distance)
      if (simd::Tap& tap = taps[taps.size() - distance]; tap.pixel == pixel) {
        tap.weight += weight / sample_count;
        return;
      }
    taps.push_back({pixel, weight / sample_count});
  };
  for (int64_t sample = 0; size > 0 && sample < sample_count; ++sample) {
    float position = start + (sample + 0.5f) * bin_size / sample_count;
    if (!(position >= -1 && position <= size)) {
      if (!is_average) add_tap(-1, 0);
      continue;
    }
    position = std::clamp<float>(position, 0, size - 1);
    const int64_t low = std::min<int64_t>(position, size - 1);
    add_tap(low, 1 - (position - low));
    add_tap(std::min(low + 1, size - 1), position - low);
  }
}

// ONNX takes the maximum of the weighted pixels, not of the interpolated values.
void compute_bin_max(float* output, const Image& image, int64_t batch_index, const TapList& rows,
                     const TapList& columns) {
  const Dims& strides = image.pixels.strides;
  const int64_t channels = image.channels, channel_stride = strides[3];
  std::fill_n(output, channels, rows.empty() || columns.empty() ? 0 : -INFINITY);
  for (const simd::Tap& row : rows)
    for (const simd::Tap& column : columns) {
      const float zero = 0, weight = row.weight * column.weight;
      const bool is_outside = row.pixel < 0 || column.pixel < 0;
      const float* input = is_outside ? &zero
                                      : image.pixels.data<float>() + batch_index * strides[0] + row.pixel * strides[1] +
                                            column.pixel * strides[2];
      for (int64_t channel = 0; channel < channels; ++channel)
        output[channel] = std::max(output[channel], weight * input[is_outside ? 0 : channel * channel_stride]);
    }
}

struct GridAxis {
  static constexpr int kMaxTaps = 4;

  enum class Mode { nearest, linear, cubic } mode;
  enum class Padding { zeros, border, reflection } padding;
  bool aligns_corners;

  float apply_padding(float position, int64_t size) const {
    if (padding == Padding::reflection) {
      const float low = aligns_corners ? 0 : -0.5f, span = aligns_corners ? size - 1 : size;
      if (!(position >= low && position <= low + span))
        position = span > 0 ? low + span - std::abs(std::fmod(std::abs(position - low), 2 * span) - span) : 0;
    }
    return padding == Padding::zeros ? position : std::min<float>(std::max(position, 0.0f), size - 1);
  }

  // Writes the taps, and returns their count.
  int compute_taps(simd::Tap* taps, float coordinate, int64_t size) const {
    const float position = aligns_corners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
    if (mode == Mode::linear) return compute_linear_taps(taps, apply_padding(position, size), size);
    int count = 0;
    const auto add_tap = [&](float pixel, float weight) {
      pixel = apply_padding(pixel, size);
      if (pixel >= 0 && pixel < size) taps[count++] = {static_cast<int64_t>(pixel), weight};
    };
    if (mode == Mode::nearest) {
      add_tap(std::nearbyint(position), 1);
      return count;
    }
    for (int tap = -1; tap < 3; ++tap) {
      const float pixel = std::floor(position) + tap;
      add_tap(pixel, evaluate_cubic(std::abs(pixel - position), -0.75));
    }
    return count;
  }
};

// Points are (x, y) or (x, y, z): the axes in reverse.
template <int kAxes>
void sample_point(float* output, const Image& image, int64_t batch_index, const GridAxis& grid, const float* point) {
  simd::Tap taps[kAxes][GridAxis::kMaxTaps];
  const auto get_taps = [&](int axis) {
    return image.make_taps(axis, taps[axis], grid.compute_taps(taps[axis], point[kAxes - 1 - axis], image.size(axis)));
  };
  if constexpr (kAxes == 2) {
    image.sum_pixels(output, batch_index, get_taps(0), get_taps(1));
  } else {
    const simd::Taps planes = get_taps(0), rows = get_taps(1);
    simd::Tap tap_lists[GridAxis::kMaxTaps * GridAxis::kMaxTaps];
    int count = 0;
    for (const simd::Tap* plane = planes.items; plane < planes.items + planes.count; ++plane)
      for (const simd::Tap* row = rows.items; row < rows.items + rows.count; ++row)
        tap_lists[count++] = {plane->pixel * planes.stride + row->pixel * rows.stride, plane->weight * row->weight};
    image.sum_pixels(output, batch_index, {tap_lists, count, 1}, get_taps(2));
  }
}

}  // namespace

KernelPtr make_roi_align(const Attributes& attributes) {
  const int64_t bins[] = {attributes.integer("output_height", 1), attributes.integer("output_width", 1)};
  const int64_t ratio = attributes.integer("sampling_ratio", 0);
  const float scale = attributes.real("spatial_scale", 1);
  const bool half_pixel = attributes["coordinate_transformation_mode"].text() == "half_pixel";
  const bool is_average = attributes["mode"].text() == "avg";
  return make_function_kernel(Layout::strided, Layout::dense, [=](Call& call) {
    const Tensor& rois = call.input(1);
    const Image image(call.input(0), 2, 9.0 * call.input(2).size() * bins[0] * bins[1]);
    const std::vector<int64_t> batch_indices = call.input(2).to_integers();
    const int64_t count = batch_indices.size();
    check(rois.dims == Dims{count, 4}, "rois must have shape [", count, ", 4], one row per batch index; got ",
          rois.dims);
    for (int64_t batch_index : batch_indices)
      check(batch_index >= 0 && batch_index < image.pixels.dims[0], "batch_indices must be in [0, ",
            image.pixels.dims[0], "); got ", batch_index);
    const Tensor& result = call.output() =
        allocate_channels_last(DType::f32, {count, image.channels, bins[0], bins[1]});
    parallel_tasks(result.size() ? count : 0, result.size() * 8, [&](int64_t roi, int) {
      std::vector<TapList> tap_lists[] = {std::vector<TapList>(bins[0]), std::vector<TapList>(bins[1])};
      for (int axis = 0; axis < 2; ++axis) {
        const float* corners = rois.data<float>() + roi * 4 + 1 - axis;
        const float shift = half_pixel ? 0.5f : 0, start = corners[0] * scale - shift,
                    size = corners[2] * scale - shift - start;
        const float bin_size = (half_pixel ? size : std::max(size, 1.0f)) / bins[axis];
        const float sample_count = ratio > 0 ? ratio : std::max(std::ceil(bin_size), 0.0f);
        check(sample_count <= kMaxSamples, "roi ", roi, " must be finite, with at most ", kMaxSamples,
              " samples per bin axis; got ", sample_count);
        for (int64_t bin = 0; bin < bins[axis]; ++bin)
          sample_bin(tap_lists[axis][bin], start + bin * bin_size, bin_size, sample_count, image.size(axis),
                     is_average);
      }
      float* output = result.data<float>() + roi * bins[0] * bins[1] * image.channels;
      for (const TapList& rows : tap_lists[0])
        for (const TapList& columns : tap_lists[1]) {
          if (is_average)
            image.sum_pixels(output, batch_indices[roi], image.make_taps(0, rows.data(), rows.size()),
                             image.make_taps(1, columns.data(), columns.size()));
          else
            compute_bin_max(output, image, batch_indices[roi], rows, columns);
          output += image.channels;
        }
    });
  });
}

KernelPtr make_grid_sample(const Attributes& attributes) {
  const GridAxis axis{parse_enum<GridAxis::Mode>(attributes, "mode", {"nearest", "linear", "cubic"}),
                      parse_enum<GridAxis::Padding>(attributes, "padding_mode", {"zeros", "border", "reflection"}),
                      attributes.integer("align_corners", 0) != 0};
  return make_function_kernel(Layout::strided, Layout::dense, [axis](Call& call) {
    const Tensor& grid = call.input(1);
    const int axes = grid.rank() == 5 ? 3 : 2;
    const Image image(call.input(0), axes, 2.0 * grid.size());
    check(grid.rank() == axes + 2 && grid.dims[0] == image.pixels.dims[0] && grid.dims.back() == axes,
          "grid must have the rank and batch size of the input ", call.input(0).dims, " and a last dimension of ", axes,
          "; got ", grid.dims);
    const Dims sizes = grid.dims.slice(1, axes + 1);
    const Tensor& result = call.output() =
        allocate_channels_last(DType::f32, Dims{grid.dims[0], image.channels} + sizes);
    const int64_t points_per_image = sizes.product();
    parallel_for(grid.size() / axes, result.size() + grid.size() * 8, [&](int64_t begin, int64_t end) {
      const float* points = grid.data<float>();
      float* output = result.data<float>();
      for (int64_t point = begin; point < end;) {
        const int64_t batch_index = point / points_per_image;
        for (const int64_t last = std::min(end, round_up(point + 1, points_per_image)); point < last; ++point)
          axes == 2 ? sample_point<2>(output + point * image.channels, image, batch_index, axis, points + 2 * point)
                    : sample_point<3>(output + point * image.channels, image, batch_index, axis, points + 3 * point);
      }
    });
  });
}

static const KernelFactory factories[] = {{"roi_align", make_roi_align}, {"grid_sample", make_grid_sample}};

}  // namespace opweld
