// Sliding windows over [batch, channels, spatial...] tensors: ONNX's geometry, and the channels-last layout.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// A window on one input size. Each list has one element per spatial axis.
struct WindowGeometry {
  Dims input, output, kernel, strides, dilations;
  Dims pad_begin, pad_end;  // negative where a transposed convolution's output is extended

  int64_t get_dilated_size(int axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }
};

class Window {
 public:
  // strides, dilations, pads, auto_pad, ceil_mode, output_padding and output_shape, as ONNX has them.
  explicit Window(const Attributes& attributes);

  // `shape` is the whole input's, and `kernel` has the spatial axes only.
  WindowGeometry get_conv_geometry(const Dims& shape, const Dims& kernel) const;
  // A pooling window may exceed its padded input: by less than one stride for one output, or two for none.
  WindowGeometry get_pool_geometry(const Dims& shape, const Dims& kernel) const;
  WindowGeometry get_transposed_geometry(const Dims& shape, const Dims& kernel) const;

  // If true, a 1x1 window reads each pixel exactly once.
  bool has_no_strides_or_pads() const;

 private:
  enum class Padding { explicit_pads, same_upper, same_lower };

  WindowGeometry init_geometry(const Dims& shape, const Dims& kernel) const;
  void split_padding(WindowGeometry& geometry, int axis, int64_t total) const;

  Dims strides_, dilations_, pads_, output_padding_, output_shape_;
  Padding padding_;
  bool ceil_mode_;
};

// {0, 2, ..., 1}
Dims get_channels_last_order(int rank);
Tensor allocate_channels_last(DType dtype, const Dims& shape);
// Returns the tensor dense with the channels innermost, and copies it only if necessary.
Tensor to_channels_last(const Tensor& tensor);

}  // namespace opweld
