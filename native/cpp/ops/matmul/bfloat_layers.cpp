#include "ops/matmul/bfloat_layers.h"

#include "gemm/dot_matrix.h"
#include "ops/conv/dot_convolution.h"
#include "ops/matmul/fc.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "ukernels/half.h"

namespace opweld {
namespace {

Tensor convert_weights_to_bf16(const Attributes& attributes) {
  const Tensor& weights = attributes["weights"].tensor();
  // Weights in a file may be unaligned, and only a copy can read those.
  const bool aligned = reinterpret_cast<uintptr_t>(weights.bytes) % sizeof(float) == 0;
  return cast(aligned ? weights : copy_to_dense(weights), DType::bf16);
}

void convert_to_bf16(const Tensor& target, const Tensor& source) {
  const int last = source.rank() - 1;
  if (source.strides[last] != 1) return copy_into(target, cast(source, DType::bf16));
  for_each_tile({&target, &source}, 1, [convert = OPWELD_SIMD(convert_float_to_half)](const Tile& tile) {
    for (int64_t row = 0; row < tile.rows; ++row)
      convert(tile.views[0].row<uint16_t>(row), tile.views[1].row<float>(row), tile.columns, true);
  });
}

class BfloatLayer {
 public:
  // `weights` is [groups, segments, segment size, columns per group].
  BfloatLayer(const Tensor& weights, const Attributes& attributes)
      : matrix_(simd::Dot::bf16, weights, attributes.copy_tensor("bias"), Lifetime::session),
        params_{weights.dims[1], weights.dims[2] / 2},
        post_ops_(attributes) {
    check(can_run(simd::Dot::bf16), "bfloat16 arithmetic requires a CPU with AVX-512 BF16; got ",
          get_hardware_config().cpu_name);
    // A zero weight that pads a k-group would not cancel a NaN after the segment.
    check(weights.dims[2] % 2 == 0, "bfloat16 weights require an even k; got ", weights.dims[2]);
  }

  // `args` describes only the rows of a.
  void run(Call& call, MatmulArgs args, const Dims& order) const {
    const BoundPostOps bound = post_ops_.bind(call.output().dims, call, order);
    args.c = call.output().data<float>();
    args.c_stride = matrix_.packed().columns();
    args.epilogue = Epilogue(bound.list());
    args.group_stride = params_.k_groups * 4;
    matrix_.multiply(args, params_);
  }

 private:
  DotMatrix matrix_;
  simd::DotParams params_;
  PostOps post_ops_;
};

}  // namespace

KernelPtr make_bfloat_fc(const Attributes& attributes) {
  const Tensor weights = convert_weights_to_bf16(attributes);
  check(weights.rank() == 2, "expected weights of rank 2; got the shape ", weights.dims);
  const BfloatLayer layer(weights.broadcast_to(Dims{1, 1} + weights.dims), attributes);
  const int64_t row_axes = attributes["row_axes"].integer(), k = weights.dims[0], columns = weights.dims[1];
  const auto run = [=](Call& call) {
    const FcShape shape(call.input(0).dims, row_axes, k, columns);
    call.output() = Tensor::empty(DType::f32, shape.result);
    if (shape.rows == 0) return;
    const Tensor x = Tensor::empty(DType::bf16, {shape.rows, k});
    convert_to_bf16(x, reshape_tensor(call.input(0), x.dims));
    const int64_t start = 0;
    MatmulArgs args{shape.rows, x.bytes, k * 2};
    args.k_offsets = &start;
    layer.run(call, args, {});
  };
  return make_function_kernel(Layout::strided, Layout::strided, run, {},
                              {BatchingTraits::Mode::row_wise, 2 * weights.size(), static_cast<int>(row_axes)});
}

KernelPtr make_bfloat_convolution(const Attributes& attributes) {
  const DotConvolution convolution(attributes);
  const BfloatLayer layer(convolution.arrange_weights(convert_weights_to_bf16(attributes)), attributes);
  return make_function_kernel(Layout::strided, Layout::strided, [=](Call& call) {
    const Tensor& x = call.input(0);
    call.output() = allocate_channels_last(DType::f32, convolution.get_output_shape(x.dims));
    if (call.output().size() == 0) return;
    const auto copy = [](const Tensor& target, const Tensor& source) { convert_to_bf16(target, source); };
    layer.run(call, convolution.prepare_input(x, DType::bf16, {0}, copy).make_matmul_args(),
              get_channels_last_order(x.rank()));
  });
}

static const KernelFactory families[] = {{"bfloat_fc", make_bfloat_fc},
                                         {"bfloat_convolution", make_bfloat_convolution}};

}  // namespace opweld
