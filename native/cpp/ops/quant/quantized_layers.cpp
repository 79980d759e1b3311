#include "ops/quant/quantized_layers.h"

#include "ops/conv/dot_convolution.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

// Returns a scalar unchanged, and otherwise a dense tensor with one element per row of `x`.
Tensor expand_to_rows(const Tensor& parameter, const Tensor& x) {
  if (!parameter || parameter.size() == 1) return parameter;
  return to_dense(parameter.broadcast_to(x.dims.slice(0, x.rank() - 1) + Dims{1}));
}

}  // namespace

void run_integer_fc(const IntegerLayer& layer, const Call& call, const Tensor& result) {
  const Tensor& x = call.input(0);
  const int64_t k = x.dims.back(), rows = x.size() / k;
  Tensor matrix = reshape_tensor(x, {rows, k});
  if (x.dtype != layer.input_type() || !layer.has_whole_k_groups() || matrix.strides[1] != 1) {
    const Tensor copy = Tensor::empty(layer.input_type(), {rows, round_up(k, 4)}).sliced(1, 0, k);
    copy_unsigned(copy, matrix);
    matrix = copy;
  }
  const int64_t start = 0;
  MatmulArgs args{rows, matrix.bytes, matrix.strides[0] * get_element_size(matrix.dtype)};
  args.k_offsets = &start;
  layer.run(call, args, expand_to_rows(call.optional(1), x),
            get_unsigned_zero_points(expand_to_rows(call.optional(2), x), x.dtype), result,
            make_identity_order(result.rank()));
}

KernelPtr make_quantized_fc(const Attributes& attributes) {
  const Tensor& weights = attributes["weights"].tensor();
  check(weights.rank() == 2, "expected weights of rank 2; got the shape ", weights.dims);
  const IntegerLayer layer(weights.broadcast_to(Dims{1, 1} + weights.dims), attributes);
  const auto run = [layer, shape = weights.dims](Call& call) {
    const Dims& x = call.input(0).dims;
    check(!x.empty() && x.back() == shape[0], "cannot multiply the shapes ", x, " and ", shape);
    call.output() = Tensor::empty(layer.get_output_type(call), x.slice(0, x.size() - 1) + Dims{shape[1]});
    run_integer_fc(layer, call, call.output());
  };
  return make_function_kernel(Layout::strided, Layout::strided, run, layer.variant(),
                              {BatchingTraits::Mode::row_wise, weights.size(), -1});
}

KernelPtr make_quantized_convolution(const Attributes& attributes) {
  const DotConvolution convolution(attributes);
  const IntegerLayer layer(convolution.arrange_weights(attributes["weights"].tensor()), attributes,
                           convolution.is_depthwise());
  const auto run = [=](Call& call) {
    const Tensor& x = call.input(0);
    const Tensor result = call.output() =
        allocate_channels_last(layer.get_output_type(call), convolution.get_output_shape(x.dims));
    if (result.size() == 0) return;
    const Dims order = get_channels_last_order(x.rank());
    const Tensor pixels = result.transposed(order), &zeros = call.optional(2);
    const std::vector<int32_t> padding = get_unsigned_zero_points(zeros, x.dtype);
    check(padding.size() == 1 || zeros.dims == Dims{x.dims[0]} + Dims::filled(x.rank() - 1, 1),
          "expected one x_zero, or one for each of ", x.dims[0], " images; got the shape ", zeros.dims);
    const auto copy = [](const Tensor& target, const Tensor& source) { copy_unsigned(target, source); };
    layer.run(call, convolution.prepare_input(x, layer.input_type(), padding, copy).make_matmul_args(),
              expand_to_rows(call.optional(1), pixels),
              get_unsigned_zero_points(expand_to_rows(zeros, pixels), x.dtype), result, order);
  };
  return make_function_kernel(Layout::strided, Layout::strided, run, layer.variant());
}

static const KernelFactory families[] = {{"quantized_fc", make_quantized_fc},
                                         {"quantized_convolution", make_quantized_convolution}};

}  // namespace opweld
