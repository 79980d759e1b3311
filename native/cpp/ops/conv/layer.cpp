#include "ops/conv/layer.h"

#include "ops/conv/layer_chain.h"

namespace opweld {

bool has_uniform_pixel_stride(const Tensor& x) {
  const Tensor transposed = x.transposed(get_channels_last_order(x.rank()));
  return x.size() > 0 && x.strides[1] == 1 && transposed.try_reshape({x.size() / x.dims[1], x.dims[1]});
}

ImageRows ImageRows::from_tensor(const Tensor& tensor) {
  // The stride of an axis of size 1 is arbitrary, and layers require evenly spaced pixels.
  const int last = tensor.rank() - 1;
  const int64_t row_count = last == 3 ? tensor.dims[2] : 1, column_count = tensor.dims[last];
  const int64_t pixel_stride = column_count > 1     ? tensor.strides[last]
                               : row_count > 1      ? tensor.strides[2]
                               : tensor.dims[0] > 1 ? tensor.strides[0]
                                                    : tensor.dims[1];
  const int64_t row_stride = row_count > 1 ? tensor.strides[2] : column_count * pixel_stride;
  return {tensor.data<float>(), tensor.dims[0] > 1 ? tensor.strides[0] : row_count * row_stride, row_stride,
          pixel_stride, tensor.dims[1] > 1 ? tensor.strides[1] : 1};
}

ConvGeometry::ConvGeometry(const Dims& shape) : shape(shape) {
  check(shape.size() == 3 || shape.size() == 4, "expected one or two spatial axes, and got the shape ", shape);
  width.input = width.output = shape.back();
  if (shape.size() == 4) height.input = height.output = shape[2];
}

ConvGeometry::ConvGeometry(int64_t batch, int64_t channels, const WindowGeometry& geometry)
    : ConvGeometry(Dims{batch, channels} + geometry.output) {
  const auto get_axis = [&](int axis) {
    return WindowAxis{geometry.input[axis],   geometry.output[axis],    geometry.kernel[axis],
                      geometry.strides[axis], geometry.dilations[axis], geometry.pad_begin[axis]};
  };
  width = get_axis(shape.size() - 3);
  if (shape.size() == 4) height = get_axis(0);
}

void Layer::run(Call& call) const {
  ChainNode node{this};
  for (size_t index = 1; index < call.inputs.size(); ++index) node.operands.push_back(index);
  call.output() = run_chain({node}, std::move(call.inputs));
}

}  // namespace opweld
