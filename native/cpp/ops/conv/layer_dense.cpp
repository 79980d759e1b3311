// Convolutions that mix channels, as GEMMs that read the input in place or from a small padded copy.
#include <cstring>

#include "ops/conv/indirection.h"
#include "ops/conv/layer.h"
#include "runtime/copy.h"
#include "runtime/scratch.h"

namespace opweld {
namespace {

constexpr int64_t kMaxBlockPixels = 240;

class DenseRun : public LayerRun {
 public:
  DenseRun(const Filters& filters, int64_t channels, const ConvGeometry& geometry, const ImageRows& input,
           const Epilogue& epilogue)
      : filters_(filters), geometry_(geometry), epilogue_(epilogue), channels_(channels), source_(input) {
    const WindowAxis &height = geometry.height, &width = geometry.width;
    const Range rows = height.get_input_range({0, height.output}), columns = width.get_input_range({0, width.output});
    has_padding_ = rows.first < 0 || rows.last > height.input || columns.first < 0 || columns.last > width.input;
    is_planar_ = input.channel_stride != 1;
    is_sequential_ = !has_padding_ && !is_planar_ && height.output == height.input && width.output == width.input;
    const int64_t pixel_bytes = channels * height.stride * width.stride * sizeof(float);
    block_pixels_ = std::clamp(get_hardware_config().l2_cache_bytes / 2 / pixel_bytes,
                               get_tuning_config().min_conv_block_pixels, kMaxBlockPixels);
    // Each block makes a pass over the weights, which costs more than the pixels' cache misses if they exceed L2.
    if (filters.weight_count() * 4 > get_hardware_config().l2_cache_bytes) block_pixels_ = kMaxBlockPixels;
    if (has_padding_) {
      const int64_t padded_width = width.get_input_range({0, std::min(block_pixels_, width.output)}).size();
      source_.channel_stride = is_planar_ ? padded_width : 1;
      source_.row_stride = padded_width * (is_planar_ ? channels : input.pixel_stride);
    }
    indirection_ = IndirectionBuffer(
        {{height.kernel, width.kernel, filters.channels()},
         {height.dilation * source_.row_stride, width.dilation * source_.pixel_stride, source_.channel_stride}});
  }

  void compute_pixels(const ImageRows& input, Range pixels, Range panels, float* target,
                      int64_t target_stride) const override {
    const int64_t output_width = geometry_.width.output;
    for (int64_t first = pixels.first, last; first < pixels.last; first = last) {
      // A padded copy is a rectangle: part of one row, or whole rows.
      const int64_t end = has_padding_ && output_width > block_pixels_
                              ? std::min(pixels.last, (first / output_width + 1) * output_width)
                              : pixels.last;
      last = first + divide_up(end - first, divide_up(end - first, block_pixels_));
      float* const block_target = target + (first - pixels.first) * target_stride;
      if (is_sequential_) {
        const int64_t row = first / output_width, output_height = geometry_.height.output;
        const float* data =
            input.get_row(row / output_height, row % output_height) + first % output_width * input.pixel_stride;
        filters_.multiply({data, input.pixel_stride, nullptr, indirection_.k_offsets.data()}, {first, last}, panels,
                          block_target, target_stride, epilogue_);
      } else {
        compute_windows(input, {first, last}, panels, block_target, target_stride);
      }
    }
  }

 private:
  void compute_windows(const ImageRows& input, Range pixels, Range panels, float* target, int64_t target_stride) const {
    const WindowAxis &height = geometry_.height, &width = geometry_.width;
    const int64_t output_width = width.output, output_height = height.output;
    const Range rows{pixels.first / output_width, (pixels.last - 1) / output_width + 1};
    const int64_t images = (rows.last - 1) / output_height - rows.first / output_height + 1;
    const Range columns = rows.size() > 1
                              ? Range{0, output_width}
                              : Range{pixels.first % output_width, pixels.first % output_width + pixels.size()};
    const Scratch padded(
        has_padding_ ? (rows.size() * height.stride + images * height.dilated_size()) * source_.row_stride : 0);
    int64_t row_offsets[kMaxBlockPixels], *row_offset = row_offsets, copied = 0;
    for (int64_t row = rows.first; row < rows.last;) {
      const int64_t image = row / output_height, top = row % output_height,
                    count = std::min(rows.last - row, output_height - top);
      int64_t origin = image * input.image_stride + top * height.stride * input.row_stride;
      if (has_padding_) {
        origin = copied - columns.first * width.stride * source_.pixel_stride;
        const Range input_range = height.get_input_range({top, top + count});
        for (int64_t y = input_range.first; y < input_range.last; ++y, copied += source_.row_stride)
          copy_row(padded.data() + copied, input, image, y, width.get_input_range(columns));
      }
      for (const int64_t end = row + count; row < end; ++row, origin += height.stride * source_.row_stride) {
        const int64_t last = std::min(output_width, pixels.last - row * output_width),
                      x_stride = width.stride * source_.pixel_stride;
        for (int64_t x = std::max<int64_t>(pixels.first - row * output_width, 0); x < last; ++x)
          *row_offset++ = origin + x * x_stride;
      }
    }
    filters_.multiply({has_padding_ ? padded.data() : input.data, 0, row_offsets, indirection_.k_offsets.data(),
                       source_.channel_stride},
                      pixels, panels, target, target_stride, epilogue_);
  }

  void copy_row(float* target, const ImageRows& input, int64_t image, int64_t y, Range columns) const {
    const Range inside = geometry_.width.clamp_to_input(columns);
    if (y < 0 || y >= geometry_.height.input || inside.size() == 0) {
      std::fill_n(target, source_.row_stride, 0.0f);
      return;
    }
    const int64_t stride = input.pixel_stride, pad_floats = (inside.first - columns.first) * stride,
                  count = inside.size() * stride;
    for (int64_t plane = 0; plane < (is_planar_ ? channels_ : 1); ++plane, target += source_.channel_stride) {
      std::fill_n(target, pad_floats, 0.0f);
      std::memcpy(target + pad_floats, input.get_row(image, y) + plane * input.channel_stride + inside.first * stride,
                  count * sizeof(float));
      std::fill(target + pad_floats + count, target + columns.size() * stride, 0.0f);
    }
  }

  const Filters& filters_;
  const ConvGeometry& geometry_;
  const Epilogue& epilogue_;
  int64_t channels_, block_pixels_;
  ImageRows source_;  // the strides of what the GEMM reads: the input or its padded copy
  bool has_padding_, is_planar_, is_sequential_;
  IndirectionBuffer indirection_;
};

Filters::Method parse_method(const Attributes& attributes) {
  if (attributes.integer("int16", 0)) return Filters::Method::int16;
  return attributes.integer("paired", 0) ? Filters::Method::paired : Filters::Method::f32;
}

// weights, bias (optional), post_ops, paired or int16 (see Filters::Method) and the attributes of ONNX's Conv.
class DenseLayer : public Layer {
 public:
  explicit DenseLayer(const Attributes& attributes)
      : Layer(attributes),
        window_(attributes),
        filters_(attributes["weights"].tensor(), attributes.copy_tensor("bias"), attributes.integer("group", 1),
                 parse_method(attributes)) {
    const Dims& shape = attributes["weights"].tensor().dims;
    kernel_ = shape.slice(2, shape.size());
    columns_ = shape[0];
    channels_ = shape[1] * attributes.integer("group", 1);
    pointwise_ = kernel_.product() == 1 && window_.has_no_strides_or_pads();
  }

  ConvGeometry get_geometry(const Dims& input) const override {
    ConvGeometry geometry(input[0], columns_, window_.get_conv_geometry(input, kernel_));
    check(input[1] == channels_, "the input has ", input[1], " channels, not ", channels_);
    return geometry;
  }
  std::string variant() const override { return filters_.matrix().format().name; }
  bool can_stream() const override { return pointwise_; }
  bool can_read_planes() const override { return channels_ <= 4 && !pointwise_ && !filters_.packs_rows(); }
  int64_t panel_count() const override { return filters_.panels().size(); }
  int64_t weight_count() const override { return filters_.weight_count(); }
  std::unique_ptr<LayerRun> start_run(const ConvGeometry& geometry, const ImageRows& input,
                                      const Epilogue& epilogue) const override {
    return std::make_unique<DenseRun>(filters_, channels_, geometry, input, epilogue);
  }

 private:
  Window window_;
  Filters filters_;
  Dims kernel_;
  int64_t channels_, columns_;
  bool pointwise_;
};

const KernelFactory factory("direct_convolution", [](const Attributes& attributes) -> KernelPtr {
  return std::make_shared<DenseLayer>(attributes);
});

}  // namespace
}  // namespace opweld
