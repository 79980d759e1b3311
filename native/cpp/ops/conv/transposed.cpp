// ConvTranspose as a matmul and an overlap-add: each input pixel yields a patch of the output. No inserted zero is
// multiplied, and there is no setup per shape. With several groups or few filters it is a direct convolution instead.
#include <optional>

#include "gemm/packed_matrix.h"
#include "ops/conv/grouped_transposed.h"
#include "ops/conv/patches.h"
#include "ops/matmul/post_ops.h"
#include "runtime/copy.h"
#include "runtime/range.h"

namespace opweld {
namespace {

constexpr int64_t kMaxDirectChannels = 64;  // with more, the GEMM outweighs the overlap-add of few filters

class TransposedWeights {
 public:
  TransposedWeights(const Tensor& weights, int64_t groups, Lifetime lifetime) {
    check(weights.dtype == DType::f32, "expected float32 weights; got ", weights.dtype);
    check(weights.rank() >= 3 && groups > 0 && weights.dims[0] % groups == 0,
          "expected weights of rank 3 or more whose first dimension is divisible by group=", groups, "; got the shape ",
          weights.dims);
    kernel = weights.dims.slice(2, weights.rank());
    channels = weights.dims[0];
    filters = weights.dims[1] * groups;
    if (weights.size() == 0) return;
    const int64_t taps = kernel.product(), k = channels / groups;
    const Tensor split = reshape_tensor(weights, {groups, k, weights.dims[1], taps});
    if (groups > 1 || (filters < GroupedTransposedWeights::kMinVectorFilters && k <= kMaxDirectChannels))
      grouped_.emplace(split, lifetime);
    else
      packed_.emplace(std::vector{reshape_tensor(split.transposed({0, 1, 3, 2}), {k, taps * filters})}, lifetime);
  }

  // `output` is channels-last and non-empty.
  void convolve(const WindowGeometry& geometry, const Tensor& x, const Tensor& bias, const Tensor& output) const {
    if (grouped_ && x.size() > 0) return grouped_->convolve(geometry, x, bias, output);
    const Dims order = get_channels_last_order(x.rank());
    copy_into(output.transposed(order), bias ? bias : Tensor::zeros(DType::f32, {}));
    if (x.size() == 0) return;
    const Tensor pixels = to_channels_last(x);
    const int64_t pixel_count = x.size() / channels, patch_size = kernel.product() * filters;
    const int64_t chunk_count = divide_up(pixel_count, get_patches_per_chunk(patch_size));
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      const Range part = Range{0, pixel_count}.part(chunk, chunk_count);
      const Tensor patches = Tensor::empty(DType::f32, {part.size(), patch_size});
      packed_->multiply(
          {part.size(), pixels.data<float>() + part.first * channels, channels, patches.data<float>(), patch_size});
      Patches(geometry, filters, part.first, part.size()).add_to(output.data<float>(), patches.data<float>());
    }
  }

  Dims kernel;
  int64_t channels, filters;

 private:
  std::optional<GroupedTransposedWeights> grouped_;
  std::optional<PackedMatrix> packed_;  // [channels, taps * filters]
};

// Inputs: x, weights, bias (optional), then the post-ops' operands. ONNX's attributes, and post_ops.
// weights: packed once and used in place of the input. The result is channels-last.
class TransposedConvolution : public Kernel {
 public:
  explicit TransposedConvolution(const Attributes& attributes)
      : window_(attributes), post_ops_(attributes), groups_(attributes.integer("group", 1)) {
    if (attributes.has("weights")) constant_.emplace(attributes["weights"].tensor(), groups_, Lifetime::session);
  }

  Layout accepts(int) const override { return Layout::strided; }

  void run(Call& call) const override {
    std::optional<TransposedWeights> request_weights;
    const TransposedWeights& weights =
        constant_ ? *constant_ : request_weights.emplace(call.input(1), groups_, Lifetime::request);
    const Tensor &x = call.input(0), &bias = call.optional(2);
    const WindowGeometry geometry = window_.get_transposed_geometry(x.dims, weights.kernel);
    const int64_t filters = weights.filters;
    check(x.dims[1] == weights.channels, "the input has ", x.dims[1], " channels, not ", weights.channels);
    check(!bias || bias.dims == Dims{filters}, "the bias has the shape ", bias.dims, ", not ", Dims{filters});
    Tensor result = allocate_channels_last(DType::f32, Dims{x.dims[0], filters} + geometry.output);
    if (result.size() > 0) weights.convolve(geometry, x, bias, result);
    call.output() = post_ops_.apply(std::move(result), call);
  }

 private:
  Window window_;
  PostOps post_ops_;
  int64_t groups_;
  std::optional<TransposedWeights> constant_;
};

KernelPtr make_transposed_convolution(const Attributes& attributes) {
  return std::make_shared<TransposedConvolution>(attributes);
}

// Col2Im is the overlap-add alone. Inputs and attributes are ONNX's.
KernelPtr make_overlap_add(const Attributes& attributes) {
  return make_function_kernel(Layout::strided, Layout::dense, [window = Window(attributes)](Call& call) {
    const Tensor& x = call.input(0);
    const Dims sizes = call.input(1).to_dims();
    WindowGeometry geometry = window.get_conv_geometry(Dims{1, 1} + sizes, call.input(2).to_dims());
    std::swap(geometry.input, geometry.output);
    const int64_t taps = geometry.kernel.product(), blocks = geometry.input.product();
    check(x.rank() == 3 && x.dims[1] % taps == 0 && x.dims[2] == blocks,
          "expected an input of shape [batch, channels * ", taps, ", ", blocks, "]; got ", x.dims);
    const int64_t batch = x.dims[0], channels = x.dims[1] / taps;
    const Tensor& result = call.output() = allocate_channels_last(DType::f32, Dims{batch, channels} + sizes);
    copy_into(result, Tensor::zeros(DType::f32, {}));
    if (result.size() == 0) return;
    const Tensor patches = to_dense(reshape_tensor(x, {batch, channels, taps, blocks}).transposed({0, 3, 2, 1}));
    Patches(geometry, channels, 0, batch * blocks).add_to(result.data<float>(), patches.data<float>());
  });
}

const KernelFactory families[] = {{"transposed_convolution", make_transposed_convolution},
                                  {"overlap_add", make_overlap_add}};

}  // namespace
}  // namespace opweld
