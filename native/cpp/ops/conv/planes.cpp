#include "ops/conv/planes.h"

#include "runtime/copy.h"
#include "runtime/scratch.h"
#include "runtime/tuning.h"
#include "ukernels/taps.h"

namespace opweld {

bool should_convolve_planes(const Tensor& x, const WindowGeometry& geometry) {
  if (x.rank() != 4 || !x.is_dense() || x.size() == 0 || x.dims[3] < get_tuning_config().min_planar_width) return false;
  return geometry.strides == Dims{1, 1} && geometry.dilations == Dims{1, 1} && geometry.output[1] <= 2 * x.dims[3];
}

Tensor convolve_planes(const Tensor& x, const WindowGeometry& geometry, const Tensor& weights, const Tensor& bias) {
  const Tensor result = Tensor::empty(DType::f32, x.dims.slice(0, 2) + geometry.output);
  const int64_t height = geometry.input[0], width = geometry.input[1], lanes = weights.dims[2];
  const int64_t rows = geometry.output[0], columns = geometry.output[1], extra_rows = geometry.kernel[0] - 1;
  const int64_t stride = round_up(columns, 16) + round_up(geometry.kernel[1] - 1, 16);
  const int64_t bands = divide_up(rows, std::max(get_tuning_config().planar_band_floats / stride, 2 * extra_rows + 1)),
                band = divide_up(rows, bands);
  parallel_for(x.dims[0] * x.dims[1] * bands, result.size(), [&](int64_t begin, int64_t end) {
    const Scratch scratch((band + extra_rows) * stride);
    float* const padded = scratch.data();
    std::fill_n(padded, (band + extra_rows) * stride, 0.0f);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t plane = task / bands, channel = plane % x.dims[1], first = rows * (task % bands) / bands;
      const int64_t count = rows * (task % bands + 1) / bands - first, top = first - geometry.pad_begin[0];
      const int64_t lines = count + extra_rows, top_padding = std::clamp<int64_t>(-top, 0, lines);
      const int64_t input_lines = std::clamp<int64_t>(height - top, top_padding, lines) - top_padding;
      std::fill_n(padded, top_padding * stride, 0.0f);
      std::fill(padded + (top_padding + input_lines) * stride, padded + lines * stride, 0.0f);
      if (input_lines > 0)
        copy_tile(DType::f32,
                  {reinterpret_cast<char*>(padded + top_padding * stride + geometry.pad_begin[1]), stride, 1},
                  {reinterpret_cast<char*>(x.data<float>() + (plane * height + top + top_padding) * width), width, 1},
                  input_lines, width);
      const simd::Filter filter{weights.data<float>() + channel / lanes * weights.strides[0] + channel % lanes, lanes,
                                geometry.kernel[0], geometry.kernel[1], bias.data<float>()[channel]};
      OPWELD_SIMD(filter_plane)(filter, result.data<float>() + (plane * rows + first) * columns, padded, stride, count,
                                columns);
    }
  });
  return result;
}

}  // namespace opweld
