// A layer of a convolutional network that can compute any range of its output pixels, so that a chain of layers can
// pass rows on while they are in cache. Layers have one or two spatial axes, and need no setup per shape.
#pragma once

#include "ops/conv/filters.h"
#include "ops/conv/window.h"

namespace opweld {

// True for a channels-last tensor, or a slice of its channels.
bool has_uniform_pixel_stride(const Tensor& x);

// A layer's input: a tensor, or a ring buffer with the latest rows of one image.
struct ImageRows {
  float* data = nullptr;
  int64_t image_stride = 0, row_stride = 0, pixel_stride = 0, channel_stride = 1;
  int64_t first = 0, ring_rows = INT64_MAX;

  static ImageRows from_tensor(const Tensor& tensor);
  float* get_row(int64_t image, int64_t y) const {
    return data + image * image_stride + (y - first < ring_rows ? y - first : (y - first) % ring_rows) * row_stride;
  }
};

// A window along one axis.
struct WindowAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad_begin = 0;

  int64_t dilated_size() const { return (kernel - 1) * dilation + 1; }
  // Returns the inputs that `outputs` read, including padding.
  Range get_input_range(Range outputs) const {
    return {outputs.first * stride - pad_begin, (outputs.last - 1) * stride - pad_begin + dilated_size()};
  }
  Range clamp_to_input(Range range) const {
    return {std::clamp<int64_t>(range.first, 0, input), std::clamp<int64_t>(range.last, 0, input)};
  }
};

// A layer's geometry for one input shape.
struct ConvGeometry {
  Dims shape;  // of the result
  WindowAxis height, width;
  std::vector<Range> input_row_ranges;  // per output row, if no window defines them; non-decreasing

  // For an output of the input's size.
  explicit ConvGeometry(const Dims& shape);
  ConvGeometry(int64_t batch, int64_t channels, const WindowGeometry& geometry);

  // Returns the input rows that these output rows read.
  Range get_input_rows(Range rows) const {
    if (input_row_ranges.empty()) return height.clamp_to_input(height.get_input_range(rows));
    return {input_row_ranges[rows.first].first, input_row_ranges[rows.last - 1].last};
  }
  int64_t channels() const { return shape[1]; }
  int64_t image_pixels() const { return height.output * width.output; }
  int64_t pixels() const { return shape[0] * image_pixels(); }
};

// A layer during one request. Pixels are numbered through the whole batch.
class LayerRun {
 public:
  virtual ~LayerRun() = default;
  // `target` is the address of the first of `pixels`. `panels` is within Layer::panel_count().
  virtual void compute_pixels(const ImageRows& input, Range pixels, Range panels, float* target,
                              int64_t target_stride) const = 0;
};

class Layer : public Kernel {
 public:
  explicit Layer(const Attributes& attributes) : post_ops(attributes) {}

  // Inputs: x, its other sources, then the post-ops' operands. The result is channels-last.
  void run(Call& call) const override;
  Layout accepts(int) const override { return Layout::strided; }

  // The number of tensors that it reads besides its input and the post-ops' operands.
  virtual int64_t source_count() const { return 0; }
  // A layer that can have sources returns a copy for one request. For get_geometry alone, `sources` need no data.
  virtual std::unique_ptr<Layer> bind_sources(const Dims& /*input*/, const std::vector<Tensor>& /*sources*/) const {
    return nullptr;
  }

  virtual ConvGeometry get_geometry(const Dims& input) const = 0;
  // Whether it can read a ring buffer or a slice of channels. If not, its input is a whole tensor.
  virtual bool can_stream() const = 0;
  // Whether it reads a tensor whose channels are not innermost.
  virtual bool can_read_planes() const { return false; }
  // The number of channel ranges that it can compute separately.
  virtual int64_t panel_count() const { return 1; }
  // The number of packed weights, which approximates its multiplications per pixel.
  virtual int64_t weight_count() const = 0;
  // `input` has no data yet if it is a ring buffer. `geometry` and `epilogue` outlive the run.
  virtual std::unique_ptr<LayerRun> start_run(const ConvGeometry& geometry, const ImageRows& input,
                                              const Epilogue& epilogue) const = 0;

  const PostOps post_ops;
};

}  // namespace opweld
