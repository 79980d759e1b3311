// Convolutions with one filter per channel.
#include "ops/conv/layer.h"
#include "ops/conv/planes.h"
#include "runtime/copy.h"
#include "ukernels/depthwise.h"

namespace opweld {
namespace {

constexpr int64_t kMaxKernelHeight = 64;

class DepthwiseRun : public LayerRun {
 public:
  DepthwiseRun(const Tensor& weights, const Tensor& bias, const ConvGeometry& geometry, const Epilogue& epilogue)
      : weights_(weights), bias_(bias), geometry_(geometry), epilogue_(epilogue) {}

  void compute_pixels(const ImageRows& input, Range pixels, Range, float* target,
                      int64_t target_stride) const override {
    const WindowAxis &height = geometry_.height, &width = geometry_.width;
    const float* rows[kMaxKernelHeight];
    simd::DepthwiseRow args{rows,
                            0,
                            width.input,
                            input.pixel_stride,
                            width.kernel,
                            width.stride,
                            width.dilation,
                            width.pad_begin,
                            nullptr,
                            weights_.strides[0],
                            bias_.data<float>(),
                            geometry_.channels()};
    args.target_stride = target_stride;
    for (int64_t pixel = pixels.first, count; pixel < pixels.last; pixel += count, target += count * target_stride) {
      const int64_t row = pixel / width.output, image = row / height.output;
      args.first = pixel % width.output;
      count = std::min(width.output - args.first, pixels.last - pixel);
      args.last = args.first + count;
      args.row_count = 0;
      for (int64_t tap = 0, y = row % height.output * height.stride - height.pad_begin; tap < height.kernel;
           ++tap, y += height.dilation) {
        if (y < 0 || y >= height.input) continue;
        if (args.row_count == 0) args.weights = weights_.data<float>() + tap * width.kernel * weights_.dims[2];
        rows[args.row_count++] = input.get_row(image, y);
      }
      // A window reads too many short runs for the hardware prefetcher, so the next output row's new rows are
      // prefetched.
      if (input.ring_rows == INT64_MAX &&
          height.input * input.row_stride * 4 > get_hardware_config().l2_cache_bytes / 2) {
        const int64_t end = height.get_input_range({0, row % height.output + 1}).last;
        const Range next_rows = height.clamp_to_input({end, end + height.stride});
        const int64_t pixel_floats = next_rows.size() * input.row_stride / width.output;
        args.prefetch_address = input.get_row(image, next_rows.first) + args.first * pixel_floats;
        args.prefetch_floats = count * pixel_floats;
      }
      args.target = target;
      args.epilogue = epilogue_.get_register_epilogue(pixel, 0);
      OPWELD_SIMD(convolve_depthwise)(args);
      epilogue_.apply_remaining(target, target_stride, pixel, 0, count, args.channels);
    }
  }

 private:
  const Tensor &weights_, &bias_;
  const ConvGeometry& geometry_;
  const Epilogue& epilogue_;
};

// weights, bias (optional), post_ops and the attributes of ONNX's Conv.
class DepthwiseLayer : public Layer {
 public:
  explicit DepthwiseLayer(const Attributes& attributes) : Layer(attributes), window_(attributes) {
    const Tensor &weights = attributes["weights"].tensor(), bias = attributes.copy_tensor("bias");
    check(weights.dtype == DType::f32, "expected float32 weights; got ", weights.dtype);
    channels_ = weights.dim(0);
    kernel_ = weights.dims.slice(2, weights.rank());
    check(weights.dim(1) == 1 && (weights.rank() == 3 || weights.dim(2) <= kMaxKernelHeight),
          "expected depthwise weights with 1 input channel and a kernel height of at most ", kMaxKernelHeight,
          "; got the shape ", weights.dims);
    check(!bias || bias.dims == Dims{channels_}, "the bias has the shape ", bias.dims, ", not ", Dims{channels_});
    const int64_t lanes = get_hardware_config().lanes, vectors = divide_up(channels_, lanes), taps = kernel_.product();
    const Tensor padded = Tensor::zeros(DType::f32, {vectors * lanes, taps});
    copy_into(padded.sliced(0, 0, channels_), reshape_tensor(weights, {channels_, taps}));
    weights_ = copy_to_dense(reshape_tensor(padded, {vectors, lanes, taps}).transposed({0, 2, 1}), Lifetime::session);
    bias_ = Tensor::zeros(DType::f32, {vectors * lanes}, Lifetime::session);
    if (bias) copy_into(bias_.sliced(0, 0, channels_), bias);
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    if (call.inputs.size() > 1 || !x.is_dense() || x.dim(1) != channels_) return Layer::run(call);
    const WindowGeometry geometry = window_.get_conv_geometry(x.dims, kernel_);
    if (!should_convolve_planes(x, geometry)) return Layer::run(call);
    call.output() = post_ops.apply(convolve_planes(x, geometry, weights_, bias_), call);
  }

  ConvGeometry get_geometry(const Dims& input) const override {
    ConvGeometry geometry(input[0], channels_, window_.get_conv_geometry(input, kernel_));
    check(input[1] == channels_, "the input has ", input[1], " channels, not ", channels_);
    return geometry;
  }
  bool can_stream() const override { return true; }
  int64_t weight_count() const override { return weights_.size(); }
  std::unique_ptr<LayerRun> start_run(const ConvGeometry& geometry, const ImageRows&,
                                      const Epilogue& epilogue) const override {
    return std::make_unique<DepthwiseRun>(weights_, bias_, geometry, epilogue);
  }

 private:
  Window window_;
  Dims kernel_;
  int64_t channels_;
  Tensor weights_, bias_;  // [vectors, taps, lanes], and whole vectors
};

const KernelFactory factory("depthwise_convolution", [](const Attributes& attributes) -> KernelPtr {
  return std::make_shared<DepthwiseLayer>(attributes);
});

}  // namespace
}  // namespace opweld
