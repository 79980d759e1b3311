// Conv as a matmul with the patches of its input. It is the reference kernel, for any rank and for non-constant
// weights.
#include "gemm/batched_matmul.h"
#include "ops/conv/patches.h"
#include "runtime/copy.h"
#include "runtime/range.h"

namespace opweld {
namespace {

// Inputs and attributes are ONNX's. The result is channels-last.
KernelPtr make_im2col_convolution(const Attributes& attributes) {
  const int64_t groups = attributes.integer("group", 1);
  return make_function_kernel(Layout::strided, Layout::dense, [=, window = Window(attributes)](Call& call) {
    const Tensor &x = call.input(0), &weights = call.input(1), &bias = call.optional(2);
    const Dims kernel = weights.dims.slice(std::min(weights.rank(), 2), weights.rank());
    WindowGeometry geometry = window.get_conv_geometry(x.dims, kernel);
    std::swap(geometry.input, geometry.output);
    const int64_t filters = weights.dims[0], channels = weights.dims[1], taps = kernel.product();
    const Tensor matrices = pack_by_taps(weights, groups, Lifetime::request);
    check(x.dims[1] == groups * channels, "the input has ", x.dims[1], " channels, not ", groups * channels);
    const int64_t pixels = x.dims[0] * geometry.input.product();
    Tensor sums = Tensor::zeros(DType::f32, {pixels, groups, filters / groups});
    if (sums.size() > 0 && x.size() > 0) {
      const Tensor images = to_channels_last(x);
      for (int64_t chunk = 0, chunks = divide_up(pixels, get_patches_per_chunk(taps * x.dims[1])); chunk < chunks;
           ++chunk) {
        const Range part = Range{0, pixels}.part(chunk, chunks);
        const Tensor patches = Tensor::zeros(DType::f32, {part.size(), taps, groups, channels});
        Patches(geometry, x.dims[1], part.first, part.size()).copy_from(images.data<float>(), patches.data<float>());
        multiply_batched(sums.sliced(0, part.first, part.size()).transposed({1, 0, 2}),
                         reshape_tensor(patches.transposed({2, 0, 1, 3}), {groups, part.size(), taps * channels}),
                         matrices);
      }
    }
    call.output() = make_biased_image(std::move(sums), Dims{x.dims[0], filters} + geometry.input, bias);
  });
}

const KernelFactory factory("im2col_convolution", make_im2col_convolution);

}  // namespace
}  // namespace opweld
