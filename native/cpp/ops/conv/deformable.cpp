// 2-D DeformConv: blocks of windows are sampled into the rows of a matmul.
#include <cmath>

#include "gemm/batched_matmul.h"
#include "ops/conv/patches.h"
#include "ops/tensor/image.h"

namespace opweld {
namespace {

// Samples the windows of a range of one image's output pixels into [pixels, groups, taps, channels per group].
struct DeformedWindows {
  Image image;
  WindowGeometry geometry;
  Tensor offsets, mask;  // dense
  int64_t groups, offset_groups;

  void sample_windows(float* samples, int64_t batch_index, int64_t first, int64_t count) const {
    const int64_t taps = geometry.kernel.product(), pixels = geometry.output.product();
    const int64_t group_channels = image.channels / groups, offset_group_channels = image.channels / offset_groups;
    const float* const start = image.pixels.data<float>() + batch_index * image.pixels.strides[0];
    const float *const offset_data = offsets.data<float>(), *const mask_data = mask ? mask.data<float>() : nullptr;
    const int64_t channel_stride = image.pixels.strides.back(), columns = geometry.output[1];
    // Each range of channels is within one weight group and one offset group.
    for (int64_t channel = 0, channel_count; channel < image.channels; channel += channel_count) {
      channel_count =
          std::min(group_channels - channel % group_channels, offset_group_channels - channel % offset_group_channels);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t plane = (batch_index * offset_groups + channel / offset_group_channels) * taps + tap;
        const int64_t top = tap / geometry.kernel[1] * geometry.dilations[0] - geometry.pad_begin[0],
                      left = tap % geometry.kernel[1] * geometry.dilations[1] - geometry.pad_begin[1];
        float* target = samples + (channel / group_channels * taps + tap) * group_channels + channel % group_channels;
        for (int64_t pixel = first, row = first / columns, column = first % columns; pixel < first + count; ++pixel) {
          const float y = top + row * geometry.strides[0] + offset_data[2 * plane * pixels + pixel],
                      x = left + column * geometry.strides[1] + offset_data[(2 * plane + 1) * pixels + pixel];
          simd::Tap y_taps[2], x_taps[2];
          image.sum_taps(target, start + channel * channel_stride, channel_count, channel_stride,
                         image.make_taps(0, y_taps,
                                         compute_linear_taps(y_taps, y, image.size(0),
                                                             mask_data ? mask_data[plane * pixels + pixel] : 1)),
                         image.make_taps(1, x_taps, compute_linear_taps(x_taps, x, image.size(1))));
          target += taps * image.channels;
          if (++column == columns) {
            column = 0;
            ++row;
          }
        }
      }
    }
  }
};

// ONNX's inputs and attributes. weights: used in place of the input. The result is channels-last.
KernelPtr make_deformable_convolution(const Attributes& attributes) {
  constexpr int64_t kBlockPixels = 96;
  const int64_t groups = attributes.integer("group", 1), offset_groups = attributes.integer("offset_group", 1);
  const bool is_constant = attributes.has("weights");
  const Dims constant_shape = is_constant ? attributes["weights"].tensor().dims : Dims();
  const Tensor constant =
      is_constant ? pack_by_taps(attributes["weights"].tensor(), groups, Lifetime::session) : Tensor();
  return make_function_kernel(Layout::strided, Layout::dense, [=, window = Window(attributes)](Call& call) {
    const Tensor &x = call.input(0), &bias = call.optional(3);
    const Tensor weights = is_constant ? constant : pack_by_taps(call.input(1), groups, Lifetime::request);
    const Dims shape = is_constant ? constant_shape : call.input(1).dims;
    check(shape.size() == 4, "expected weights of rank 4; got the shape ", shape);
    const DeformedWindows windows{Image(x, 2, INFINITY),
                                  window.get_conv_geometry(x.dims, shape.slice(2, 4)),
                                  call.input(2),
                                  call.optional(4),
                                  groups,
                                  offset_groups};
    const int64_t batch = x.dims[0], filters = shape[0], k = weights.dims[1], taps = shape[2] * shape[3];
    const Dims sizes = windows.geometry.output;
    check(x.dims[1] == groups * shape[1], "the input has ", x.dims[1], " channels, not ", groups * shape[1]);
    check(offset_groups > 0 && x.dims[1] % offset_groups == 0, "expected offset_group to be a positive divisor of ",
          x.dims[1], " channels; got ", offset_groups);
    check(windows.offsets.dims == Dims{batch, 2 * offset_groups * taps} + sizes, "expected offsets of shape ",
          Dims{batch, 2 * offset_groups * taps} + sizes, "; got ", windows.offsets.dims);
    check(!windows.mask || windows.mask.dims == Dims{batch, offset_groups * taps} + sizes, "expected a mask of shape ",
          Dims{batch, offset_groups * taps} + sizes, "; got ", windows.mask.dims);
    const int64_t pixels = sizes.product(), blocks = divide_up(pixels, kBlockPixels);
    Tensor sums =
        (k ? Tensor::empty : Tensor::zeros)(DType::f32, {batch, pixels, groups, filters / groups}, Lifetime::request);
    parallel_tasks(sums.size() && k ? batch * blocks : 0, batch * pixels * groups * k * 4, [&](int64_t task, int) {
      const int64_t batch_index = task / blocks, first = task % blocks * kBlockPixels,
                    count = std::min(kBlockPixels, pixels - first);
      const Tensor samples = Tensor::empty(DType::f32, {count, groups, k});
      windows.sample_windows(samples.data<float>(), batch_index, first, count);
      const Tensor part =
          reshape_tensor(sums.sliced(0, batch_index, 1).sliced(1, first, count), {count, groups, filters / groups});
      multiply_batched(part.transposed({1, 0, 2}), samples.transposed({1, 0, 2}), weights);
    });
    call.output() = make_biased_image(std::move(sums), Dims{batch, filters} + sizes, bias);
  });
}

const KernelFactory factory("deformable_convolution", make_deformable_convolution);

}  // namespace
}  // namespace opweld
