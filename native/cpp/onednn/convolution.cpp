// Convolutions on oneDNN: forward or transposed, in one to three dimensions, with any groups.
//
// Inputs: x, weights, bias (optional), then the post-ops' operands. The result is channels-last.
// Attributes: those of ONNX, transposed and post_ops. The attribute weights is packed once, and replaces that input.
#include "onednn/defects.h"
#include "onednn/engine.h"
#include "onednn/onednn.h"
#include "ops/conv/window.h"
#include "ops/matmul/post_ops.h"
#include "ops/tensor/elementwise.h"
#include "runtime/copy.h"
#include "runtime/shape_cache.h"

namespace opweld::onednn {
namespace {

dnnl::memory::dims to_onednn_dims(const Dims& dims, int64_t offset = 0) {
  dnnl::memory::dims result;
  for (int64_t size : dims) result.push_back(size + offset);
  return result;
}

Descriptor describe_float32(const Dims& dims, FormatTag tag) {
  return {to_onednn_dims(dims), dnnl::memory::data_type::f32, tag};
}

Descriptor describe_image(const Dims& dims) {
  return describe_float32(dims, dims.size() == 3   ? FormatTag::nwc
                                : dims.size() == 4 ? FormatTag::nhwc
                                                   : FormatTag::ndhwc);
}

Tensor pack_weights(const Tensor& weights, const Descriptor& layout, Lifetime lifetime) {
  Tensor packed = allocate_in_layout(DType::f32, layout, lifetime);
  reorder_tensor(packed, weights);
  return packed;
}

class OnednnConvolution : public Kernel {
 public:
  explicit OnednnConvolution(const Attributes& attributes)
      : window_(attributes),
        post_ops_(attributes),
        group_count_(attributes.integer("group", 1)),
        is_transposed_(attributes.integer("transposed", 0)) {
    if (!attributes.has("weights")) return;
    unpacked_ = split_groups(attributes.copy_tensor("weights"));
    constant_shape_ = unpacked_.dims;
  }

  Layout accepts(int input) const override { return input == 1 || input == 2 ? Layout::dense : Layout::strided; }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor input_weights = constant_shape_.empty() ? split_groups(call.input(1)) : Tensor();
    const Dims shape = input_weights ? input_weights.dims : constant_shape_, kernel = shape.slice(3, shape.size());
    const WindowGeometry geometry =
        is_transposed_ ? window_.get_transposed_geometry(x.dims, kernel) : window_.get_conv_geometry(x.dims, kernel);
    const int64_t filters = group_count_ * shape[1];
    check(x.dims[1] == group_count_ * shape[2], "the input has ", x.dims[1], " channels, not ",
          group_count_ * shape[2]);
    const Tensor& bias = call.optional(2);
    check(!bias || bias.dims == Dims{filters}, "expected a bias of shape ", Dims{filters}, "; got ", bias.dims);
    Tensor result = allocate_channels_last(DType::f32, Dims{x.dims[0], filters} + geometry.output);
    const Dims bias_shape = Dims{filters} + Dims::filled(kernel.size(), 1);
    if (x.size() == 0 || result.size() == 0) {
      copy_into(result, bias ? reshape_tensor(bias, bias_shape) : Tensor::zeros(DType::f32, {}));
    } else {
      const bool avoids_brgemm = has_defect(x.dims, kernel, geometry);
      const bool adds_bias = bias && is_transposed_ && avoids_brgemm;  // the backward primitive takes no bias
      run_primitive(result, to_channels_last(x), input_weights, shape, adds_bias ? Tensor() : bias, geometry,
                    avoids_brgemm);
      if (adds_bias) {
        const Tensor addend = reshape_tensor(bias, bias_shape);
        result = run_program({{{simd::MapKind::add, 0, 0}, 0, 1}}, {&result, &addend});
      }
    }
    call.output() = post_ops_.apply(std::move(result), call);
  }

 private:
  struct CachedPrimitive {
    dnnl::primitive primitive;
    Descriptor weights;
  };

  // Returns a view of shape [groups, filters, channels, kernel...].
  Tensor split_groups(const Tensor& weights) const {
    weights.data<float>();
    check(weights.rank() >= 3 && weights.rank() <= 5, "expected weights of rank 3 to 5; got the shape ", weights.dims);
    check(group_count_ > 0 && weights.dims[0] % group_count_ == 0,
          "group must be a positive divisor of the weights' first dimension, ", weights.dims[0], "; got ",
          group_count_);
    const Tensor grouped = reshape_tensor(
        weights, Dims{group_count_, weights.dims[0] / group_count_} + weights.dims.slice(1, weights.rank()));
    return is_transposed_
               ? grouped.transposed(Dims{0, 2, 1} + make_identity_order(grouped.rank()).slice(3, grouped.rank()))
               : grouped;
  }

  // oneDNN has more kernels for weights without a group axis.
  Dims drop_unit_group_axis(const Dims& shape) const { return shape.slice(group_count_ == 1, shape.size()); }

  bool has_defect(const Dims& x, const Dims& kernel, const WindowGeometry& geometry) const {
    const auto get_axis = [&](int offset_from_end) -> ConvolutionAxis {
      const int axis = kernel.size() - offset_from_end;
      if (axis < 0) return {};
      return {x[2 + axis],
              geometry.output[axis],
              kernel[axis],
              geometry.strides[axis],
              geometry.dilations[axis],
              std::max(geometry.pad_begin[axis], geometry.pad_end[axis])};
    };
    return has_convolution_defect(*version(),
                                  {is_transposed_, group_count_, x[1], get_axis(3), get_axis(2), get_axis(1)});
  }

  // A transposed convolution as the data gradient of a convolution. Each implementation of oneDNN's deconvolution
  // selects such a primitive internally, where BRGEMM cannot be skipped.
  CachedPrimitive prepare_backward_data(const Dims& x, const Dims& weights, const Dims& result,
                                        const WindowGeometry& geometry) const {
    const Dims shape = drop_unit_group_axis(weights);
    std::vector<int> swap_channels(shape.size());
    std::iota(swap_channels.begin(), swap_channels.end(), 0);
    std::swap(swap_channels[group_count_ > 1], swap_channels[(group_count_ > 1) + 1]);
    Dims swapped_shape;
    for (int axis : swap_channels) swapped_shape.push_back(shape[axis]);
    const auto algorithm = dnnl::algorithm::convolution_direct;
    const Descriptor source = describe_image(result), filters = describe_float32(swapped_shape, FormatTag::any);
    const auto strides = to_onednn_dims(geometry.strides), dilations = to_onednn_dims(geometry.dilations, -1);
    const auto pad_begin = to_onednn_dims(geometry.pad_begin), pad_end = to_onednn_dims(geometry.pad_end);
    const dnnl::convolution_forward::primitive_desc hint(get_engine(), dnnl::prop_kind::forward_training, algorithm,
                                                         source, filters, describe_image(x), strides, dilations,
                                                         pad_begin, pad_end);
    dnnl::convolution_backward_data::primitive_desc primitive_desc(get_engine(), algorithm, source, filters,
                                                                   describe_image(x), strides, dilations, pad_begin,
                                                                   pad_end, hint, make_primitive_attr());
    skip_brgemm(primitive_desc);
    return {dnnl::primitive(primitive_desc), primitive_desc.weights_desc().permute_axes(swap_channels)};
  }

  template <class Primitive>
  CachedPrimitive prepare_forward(dnnl::algorithm algorithm, const Dims& x, const Dims& weights, bool has_bias,
                                  const Dims& result, const WindowGeometry& geometry,
                                  bool avoids_brgemm = false) const {
    typename Primitive::primitive_desc primitive_desc(
        get_engine(), dnnl::prop_kind::forward_inference, algorithm, describe_image(x),
        describe_float32(drop_unit_group_axis(weights), FormatTag::any),
        has_bias ? describe_float32({result[1]}, FormatTag::a) : Descriptor(), describe_image(result),
        to_onednn_dims(geometry.strides), to_onednn_dims(geometry.dilations, -1), to_onednn_dims(geometry.pad_begin),
        to_onednn_dims(geometry.pad_end), make_primitive_attr());
    if (avoids_brgemm) skip_brgemm(primitive_desc);
    return {Primitive(primitive_desc), primitive_desc.weights_desc()};
  }

  // Caches the constant weights for each layout. The first packed copy replaces the unpacked weights.
  Tensor get_packed_weights(const Descriptor& layout) const {
    std::lock_guard lock(mutex_);
    for (const auto& [cached_layout, weights] : packed_)
      if (cached_layout == layout) return weights;
    const Tensor source =
        unpacked_ ? reshape_tensor(unpacked_, drop_unit_group_axis(unpacked_.dims)) : packed_[0].second;
    packed_.emplace_back(layout, pack_weights(source, layout, Lifetime::session));
    unpacked_ = Tensor();
    return packed_.back().second;
  }

  void run_primitive(const Tensor& result, const Tensor& x, const Tensor& input_weights, const Dims& shape,
                     const Tensor& bias, const WindowGeometry& geometry, bool avoids_brgemm) const {
    const bool has_bias = static_cast<bool>(bias);
    const bool is_backward = is_transposed_ && avoids_brgemm;
    const OneDnnThreads threads((x.size() + result.size()) * 8);
    const CachedPrimitive cached = primitives_.get({x.dims, shape, Dims{has_bias, threads.size()}}, [&] {
      if (is_backward) return prepare_backward_data(x.dims, shape, result.dims, geometry);
      return is_transposed_
                 ? prepare_forward<dnnl::deconvolution_forward>(dnnl::algorithm::deconvolution_direct, x.dims, shape,
                                                                has_bias, result.dims, geometry)
                 : prepare_forward<dnnl::convolution_forward>(dnnl::algorithm::convolution_direct, x.dims, shape,
                                                              has_bias, result.dims, geometry, avoids_brgemm);
    });
    const Tensor weights = input_weights ? pack_weights(reshape_tensor(input_weights, drop_unit_group_axis(shape)),
                                                        cached.weights, Lifetime::request)
                                         : get_packed_weights(cached.weights);
    const auto wrap_buffer = [](const Descriptor& layout, void* data) {
      return dnnl::memory(layout, get_engine(), data);
    };
    Arguments arguments = {
        {is_backward ? DNNL_ARG_DIFF_DST : DNNL_ARG_SRC, wrap_buffer(describe_image(x.dims), x.data<float>())},
        {DNNL_ARG_WEIGHTS, wrap_buffer(cached.weights, weights.bytes)},
        {is_backward ? DNNL_ARG_DIFF_SRC : DNNL_ARG_DST, wrap_buffer(describe_image(result.dims), result.bytes)}};
    if (has_bias)
      arguments.emplace(DNNL_ARG_BIAS, wrap_buffer(describe_float32(bias.dims, FormatTag::a), bias.data<float>()));
    execute_primitive(cached.primitive, std::move(arguments));
  }

  Window window_;
  PostOps post_ops_;
  int64_t group_count_;
  bool is_transposed_;
  Dims constant_shape_;
  ShapeCache<CachedPrimitive> primitives_;
  mutable std::mutex mutex_;
  mutable Tensor unpacked_;
  mutable std::vector<std::pair<Descriptor, Tensor>> packed_;
};

const KernelFactory convolution_factory("onednn_convolution", [](const Attributes& attributes) -> KernelPtr {
  return std::make_shared<OnednnConvolution>(attributes);
});

}  // namespace
}  // namespace opweld::onednn
