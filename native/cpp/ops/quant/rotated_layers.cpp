// FC and convolution on the GEMM of ukernels/rotated_gemm.h. Both take these optional attributes:
// balance: a positive factor for each input channel, which multiplies x and divides the weights.
// emulate_vnni: selects RotatedDot::emulated_vnni.
#include <cstring>
#include <random>

#include "gemm/dot_matrix.h"
#include "ops/conv/indirection.h"
#include "ops/conv/window.h"
#include "ops/matmul/fc.h"
#include "runtime/copy.h"
#include "ukernels/rotated_gemm.h"

namespace opweld {
namespace {

using simd::kRotatedBlockFloats;
using simd::kRotationSize;
using simd::RotatedDot;

RotatedDot select_rotated_dot(const Attributes& attributes) {
  if (attributes.integer("emulate_vnni", 0) || !can_run(simd::Dot::u8s8)) return RotatedDot::emulated_vnni;
  return can_run(simd::Dot::u8s8_vnni) ? RotatedDot::vnni : RotatedDot::sums_16;
}

// The factors that precede the Hadamard transforms, for channels that are padded to whole blocks.
struct ChannelFactors {
  std::vector<float> rows, weights;  // those of the weights repeat for each tap

  ChannelFactors(const Attributes& attributes, int64_t channels, int64_t taps) {
    const Tensor balance = attributes.copy_tensor("balance");
    check(!balance || (balance.dtype == DType::f32 && balance.dims == Dims{channels}),
          "expected a float32 balance of shape ", Dims{channels}, "; got ", balance.dtype, " of shape ", balance.dims);
    for (int64_t tap = 0; tap < taps; ++tap) {
      std::minstd_rand signs;
      for (int64_t index = 0; index < round_up(channels, kRotationSize); ++index) {
        const float magnitude = balance && index < channels ? balance.data<float>()[index] : 1;
        const float factor = signs() >> 15 & 1 ? -magnitude : magnitude;
        // The two transforms together multiply by kRotationSize.
        if (tap == 0) rows.push_back(factor / kRotationSize);
        weights.push_back(1 / factor);
      }
    }
  }
};

// For rows that are already quantized. K is not blocked.
Format make_rotated_format(RotatedDot dot, const std::shared_ptr<const ChannelFactors>& factors) {
  constexpr const char* kNames[] = {"rotated int8 VNNI", "rotated int8, portable", "rotated int8"};
  Format format{kNames[static_cast<int>(dot)], simd::kMaxMr, simd::get_nr(active_isa()), int64_t{1} << 40};
  format.kr = kRotationSize;
  format.get_block_bytes = [=](int64_t kc, int64_t width) {
    return simd::count_rotated_blocks(kc) * simd::get_rotated_block_rows(dot) * width * 4;
  };
  format.pack_weights = [=](char* target, char* weights, Range k_range, int64_t width, const float*) {
    OPWELD_SIMD(pack_rotated_weights)(reinterpret_cast<int32_t*>(target), reinterpret_cast<float*>(weights),
                                      k_range.size(), width, factors->weights.data() + k_range.first, dot);
  };
  format.gemm_ukernel = [=](const simd::GemmArgs& gemm) { OPWELD_SIMD(multiply_rotated)(gemm, dot); };
  return format;
}

// Takes the attributes of make_packed_fc, without `storage`. The driver quantizes the rows of x as it packs them.
KernelPtr make_rotated_fc(const Attributes& attributes) {
  std::vector<Tensor> parts;
  std::vector<int64_t> widths;
  for (const Attribute& part : attributes["weights"].list()) {
    parts.push_back(part.tensor());
    widths.push_back(parts.back().dim(1));
  }
  const PackedMatrix::Shape shape = PackedMatrix::get_shape(parts, attributes.has("gate") ? 2 : 1);
  const auto factors = std::make_shared<const ChannelFactors>(attributes, shape.k, 1);
  Format format = make_rotated_format(select_rotated_dot(attributes), factors);
  format.get_packed_row_floats = [](int64_t kc) { return simd::count_rotated_blocks(kc) * kRotatedBlockFloats; };
  format.pack_rows = [=](const simd::GemmArgs& gemm) { OPWELD_SIMD(pack_rotated_rows)(gemm, factors->rows.data()); };
  const auto matrix = std::make_shared<PackedMatrix>(format, shape, attributes.copy_tensor("bias"));
  matrix->pack(parts);
  return make_fc(matrix, widths, attributes);
}

// Takes weights, bias (optional), post_ops and the window's attributes, for one group. Each pixel is quantized once,
// into a padded image that an indirect GEMM reads. The result is channels-last.
class RotatedConvolution : public Kernel {
 public:
  explicit RotatedConvolution(const Attributes& attributes)
      : window_(attributes),
        post_ops_(attributes),
        shape_(get_weight_shape(attributes)),
        kernel_(shape_.slice(2, shape_.size())),
        blocks_(simd::count_rotated_blocks(shape_[1])),
        factors_(std::make_shared<const ChannelFactors>(attributes, shape_[1], kernel_.product())),
        matrix_(make_rotated_format(select_rotated_dot(attributes), factors_),
                {kernel_.product() * blocks_ * kRotationSize, shape_[0]}, attributes.copy_tensor("bias")) {
    matrix_.fill_or_restore([&] {
      const Tensor padded = Tensor::zeros(DType::f32, Dims{shape_[0]} + kernel_ + Dims{blocks_ * kRotationSize});
      copy_into(padded.sliced(padded.rank() - 1, 0, shape_[1]),
                attributes["weights"].tensor().transposed(get_channels_last_order(shape_.size())));
      matrix_.pack_uncached({reshape_tensor(padded, {shape_[0], matrix_.k()}).transposed({1, 0})});
    });
  }

  Layout accepts(int) const override { return Layout::strided; }
  std::string variant() const override { return matrix_.format().name; }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const WindowGeometry geometry = window_.get_conv_geometry(x.dims, kernel_);
    check(x.dims[1] == shape_[1], "the input has ", x.dims[1], " channels, not ", shape_[1]);
    const Tensor result = call.output() =
        allocate_channels_last(DType::f32, Dims{x.dims[0], shape_[0]} + geometry.output);
    if (result.size() == 0) return;
    const Tensor image = quantize_image(to_channels_last(x), geometry);
    Dims pixel_strides{image.strides[0]}, tap_strides;
    for (int axis = 0; axis < kernel_.size(); ++axis) {
      pixel_strides.push_back(image.strides[axis + 1] * geometry.strides[axis]);
      tap_strides.push_back(image.strides[axis + 1] * geometry.dilations[axis]);
    }
    const IndirectionBuffer indirection({kernel_ + Dims{blocks_}, tap_strides + Dims{kRotatedBlockFloats}},
                                        {Dims{x.dims[0]} + geometry.output, pixel_strides});
    const ImageEpilogue epilogue(post_ops_, result.dims, call);
    matrix_.multiply({result.size() / shape_[0], image.bytes, 0, result.data<float>(), shape_[0], epilogue, nullptr,
                      indirection.row_offsets.data(), indirection.k_offsets.data()});
  }

 private:
  static Dims get_weight_shape(const Attributes& attributes) {
    const Tensor& weights = attributes["weights"].tensor();
    check(weights.rank() > 2 && weights.size() > 0 && weights.dtype == DType::f32,
          "expected non-empty float32 weights of rank 3 or more; got ", weights.dtype, " of shape ", weights.dims);
    return weights.dims;
  }

  // Returns [batch, padded spatial axes..., quantized channels]. The padding has a scale of zero.
  Tensor quantize_image(const Tensor& x, const WindowGeometry& geometry) const {
    const int axes = kernel_.size();
    const int64_t pixel_floats = blocks_ * kRotatedBlockFloats, width = geometry.input.back();
    Dims padded_sizes = geometry.input;
    for (int axis = 0; axis < axes; ++axis) padded_sizes[axis] += geometry.pad_begin[axis] + geometry.pad_end[axis];
    const Tensor image = (padded_sizes == geometry.input ? Tensor::empty : Tensor::zeros)(
        DType::f32, Dims{x.dims[0]} + padded_sizes + Dims{pixel_floats}, Lifetime::request);
    int64_t origin = 0;
    for (int axis = 0; axis < axes; ++axis) origin += geometry.pad_begin[axis] * image.strides[axis + 1];
    const IndirectionBuffer lines({Dims{x.dims[0]} + geometry.input.slice(0, axes - 1), image.strides.slice(0, axes)});
    parallel_for(lines.k_offsets.size(), 2 * x.size(), [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        simd::GemmArgs gemm{width, shape_[1], 0, x.data<float>() + line * width * shape_[1], shape_[1]};
        gemm.c = image.data<float>() + origin + lines.k_offsets[line];
        gemm.c_stride = pixel_floats;
        OPWELD_SIMD(pack_rotated_rows)(gemm, factors_->rows.data());
      }
    });
    return image;
  }

  Window window_;
  PostOps post_ops_;
  Dims shape_, kernel_;
  int64_t blocks_;  // per pixel
  std::shared_ptr<const ChannelFactors> factors_;
  PackedMatrix matrix_;
};

KernelPtr make_rotated_convolution(const Attributes& attributes) {
  return std::make_shared<RotatedConvolution>(attributes);
}

const KernelFactory families[] = {{"rotated_fc", make_rotated_fc}, {"rotated_convolution", make_rotated_convolution}};

}  // namespace
}  // namespace opweld
