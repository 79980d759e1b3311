#include "gemm/block_matrix.h"

#include <cstring>
#include <numeric>

#include "gemm/dot_matrix.h"
#include "runtime/scratch.h"
#include "runtime/weight_journal.h"
#include "ukernels/half.h"

namespace opweld {
namespace {

using simd::BlockLayout;
using ScaleType = BlockLayout::ScaleType;

constexpr int64_t kMaxGroupSize = 128;  // larger blocks repeat their scales, at little cost

bool is_exact_in_16_bits(const Tensor& tensor, bool bf16) {
  constexpr int64_t kChunk = 1024;
  uint16_t converted[kChunk];
  float restored[kChunk];
  for (int64_t first = 0, size = tensor ? tensor.size() : 0; first < size; first += kChunk) {
    const int64_t count = std::min(kChunk, size - first);
    OPWELD_SIMD(convert_float_to_half)(converted, tensor.data<float>() + first, count, bf16);
    OPWELD_SIMD(convert_half_to_float)(restored, converted, count, bf16);
    if (std::memcmp(restored, tensor.data<float>() + first, count * sizeof(float))) return false;
  }
  return true;
}

// Scales are often exact in 16 bits, and are a fifth of the bytes that decoding reads.
ScaleType select_scale_type(const std::vector<BlockMatrix::Part>& parts) {
  const auto is_exact = [&](bool bf16) {
    return std::all_of(parts.begin(), parts.end(), [=](const BlockMatrix::Part& part) {
      return is_exact_in_16_bits(part.scales, bf16) && is_exact_in_16_bits(part.zeros, bf16);
    });
  };
  return is_exact(true)                                     ? ScaleType::bf16
         : active_isa() != Isa::baseline && is_exact(false) ? ScaleType::f16
                                                            : ScaleType::f32;
}

void multiply_floats(const BlockLayout& layout, const simd::GemmArgs& gemm) {
  if (gemm.rows <= get_tuning_config().max_register_dequantize_rows) return OPWELD_SIMD(multiply_blocks)(layout, gemm);
  const Scratch weights(gemm.kc * gemm.b_stride);
  OPWELD_SIMD(dequantize_blocks)(layout, weights.data(), static_cast<const char*>(gemm.b), gemm.b_stride, gemm.kc, 0,
                                 gemm.b_stride);
  simd::GemmArgs f32_args = gemm;
  f32_args.b = weights.data();
  OPWELD_SIMD(multiply_panel)(f32_args);
}

Format make_block_format(const BlockLayout& layout, int64_t k_size, bool int8_rows, bool vnni) {
  Format format = make_f32_format();
  format.name = std::to_string(layout.bits) + "-bit blocks, " + (int8_rows ? "int8" : "float32") + " activations";
  format.kr = layout.group;
  format.max_kc = int8_rows ? get_tuning_config().block_int8_kc : get_tuning_config().block_f32_kc;
  format.get_block_bytes = [=](int64_t k, int64_t width) { return divide_up(k, layout.group) * layout.size() * width; };
  if (int8_rows) {
    format.gemm_ukernel = [=](const simd::GemmArgs& gemm) { OPWELD_SIMD(multiply_blocks_int8)(layout, vnni, gemm); };
    format.gemv_ukernel = [=](const simd::GemvArgs& gemm) { OPWELD_SIMD(multiply_vector_int8)(layout, vnni, gemm); };
    // The next layer's quantization magnifies a last-bit difference, so the GEMM must round as the GEMV does.
    format.fuses_post_ops = false;
    format.get_packed_row_floats = [=](int64_t k) {
      return divide_up(k, layout.row_block_size()) * (layout.row_block_size() + sizeof(simd::RowBlockParams)) /
             sizeof(float);
    };
    format.pack_rows = [=](const simd::GemmArgs& gemm) { OPWELD_SIMD(quantize_row_blocks)(layout, gemm); };
    return format;
  }
  format.gemm_ukernel = [=](const simd::GemmArgs& gemm) { multiply_floats(layout, gemm); };
  format.gemv_ukernel = nullptr;
  const int64_t k_alignment = std::max(8, 32 / layout.bits);
  if (k_size % k_alignment == 0) return format;
  format.get_packed_row_floats = [=](int64_t k) { return round_up(k, k_alignment); };
  format.pack_rows = [=](const simd::GemmArgs& gemm) {
    for (int64_t row = 0; row < gemm.rows; ++row) {
      float* const end =
          std::copy_n(static_cast<const float*>(gemm.a) + row * gemm.a_stride, gemm.kc, gemm.c + row * gemm.c_stride);
      std::fill_n(end, -gemm.kc & (k_alignment - 1), 0.0f);
    }
  };
  return format;
}

// Packs `columns` of `part` into one group of a panel, starting at panel_column.
void pack_group(const BlockLayout& layout, char* group, int64_t width, int64_t panel_column,
                const BlockMatrix::Part& part, Range columns, int64_t first_k, int64_t block_size) {
  float values[simd::get_nr(Isa::avx512)];
  for (int row = 0; row <= layout.has_zeros; ++row) {
    const Tensor& source = row ? part.zeros : part.scales;
    const float* const first = source.data<float>() + columns.first * source.dims[1] + first_k / block_size;
    for (int64_t column = 0; column < columns.size(); ++column) values[column] = first[column * source.dims[1]];
    char* const target = group + (row * width + panel_column) * layout.scale_size();
    if (layout.scale_type == ScaleType::f32)
      std::memcpy(target, values, columns.size() * sizeof(float));
    else
      OPWELD_SIMD(convert_float_to_half)(reinterpret_cast<uint16_t*>(target), values, columns.size(),
                                         layout.scale_type == ScaleType::bf16);
  }
  const int64_t stride = part.quantized_weights.strides[0];
  const char* source = part.quantized_weights.bytes + columns.first * stride + first_k * layout.bits / 8;
  char* target = group + layout.header_size() * width + panel_column * 4;
  for (int64_t column = 0; column < columns.size(); ++column, source += stride, target += 4)
    for (int k_group = 0; k_group < layout.group * layout.bits / 32; ++k_group)
      std::memcpy(target + k_group * width * 4, source + k_group * 4, 4);
}

}  // namespace

BlockMatrix::BlockMatrix(std::vector<Part> parts, const Settings& settings, const Tensor& bias,
                         Tensor (*to_dense_f32)(const Tensor&)) {
  const int64_t k_size = settings.k, bits = settings.bits, block_size = settings.block_size;
  check((bits == 2 || bits == 4 || bits == 8) && block_size > 0 && block_size % (bits == 2 ? 16 : 8) == 0 && k_size > 0,
        "block quantization requires bits of 2, 4 or 8, a block_size that is a positive multiple of 8 (16 for 2 bits), "
        "and k > 0; got bits=",
        bits, ", block_size=", block_size, ", k=", k_size);
  int64_t columns = 0;
  for (const Part& part : parts) {
    const Dims shape{part.quantized_weights.dim(0), divide_up(k_size, block_size)};
    check(part.quantized_weights.dtype == DType::u8 &&
              part.quantized_weights.dims == Dims{shape[0], shape[1] * block_size * bits / 8} &&
              part.quantized_weights.strides[1] == 1 && part.scales.dims == shape &&
              bool(part.zeros) == bool(parts[0].zeros) && (!part.zeros || part.zeros.dims == shape),
          "expected uint8 weights of shape ", Dims{shape[0], shape[1] * block_size * bits / 8},
          " with dense rows, and scales and zero points (for all parts or none) of shape ", shape, "; got ",
          part.quantized_weights.dtype, " weights ", part.quantized_weights.dims, ", scales ", part.scales.dims,
          " and zero points ", part.zeros.dims);
    columns += shape[0];
  }
  const bool vnni = can_run(simd::Dot::u8s8_vnni);
  const bool int8_rows =
      settings.allow_int8_rows && block_size % 16 == 0 && (vnni || (bits <= 4 && can_run(simd::Dot::u8s8)));
  Tensor scale_type = Tensor::empty(DType::i32, {1});
  fill_or_restore(scale_type, [&] {  // if this runs, so does the packing below
    for (Part& part : parts) {
      part.scales = to_dense_f32(part.scales);
      if (part.zeros) part.zeros = to_dense_f32(part.zeros);
    }
    *scale_type.data<int32_t>() = static_cast<int32_t>(select_scale_type(parts));
  });
  const int32_t type_index = *scale_type.data<int32_t>();
  check(type_index >= 0 && type_index < 3, "expected a scale type of 0 to 2; got ", type_index);
  layout_ = {int(bits), int(std::gcd(block_size, kMaxGroupSize)), static_cast<ScaleType>(type_index),
             bool(parts.at(0).zeros), get_hardware_config().has_non_temporal_prefetch};
  packed_ = std::make_shared<PackedMatrix>(make_block_format(layout_, k_size, int8_rows, vnni),
                                           PackedMatrix::Shape{k_size, columns, settings.groups}, bias);
  const auto pack_block = [&](char* target, const PackedMatrix::Panel& panel, Range rows) {
    const int64_t group_bytes = layout_.size() * panel.width;
    for (int64_t k = rows.first; k < rows.last; k += layout_.group, target += group_bytes) {
      if (panel.columns.size() < panel.width) std::memset(target, 0, group_bytes);
      int64_t start = 0;
      for (const Part& part : parts) {
        const int64_t first = std::max(start, panel.columns.first);
        const int64_t last = std::min(start + part.quantized_weights.dims[0], panel.columns.last);
        if (first < last)
          pack_group(layout_, target, panel.width, first - panel.columns.first, part, {first - start, last - start}, k,
                     block_size);
        start += part.quantized_weights.dims[0];
      }
    }
  };
  packed_->fill_or_restore([&] { packed_->for_each_block(pack_block); });
}

void BlockMatrix::dequantize_column(int64_t column, float* target) const {
  const auto& panels = packed_->panels();
  const auto& panel = *std::partition_point(panels.begin(), panels.end(), [=](const PackedMatrix::Panel& candidate) {
    return candidate.columns.last <= column;
  });
  const int64_t k_size = packed_->k(), lanes = get_hardware_config().lanes, panel_column = column - panel.columns.first;
  const Scratch vectors(k_size * lanes);
  OPWELD_SIMD(dequantize_blocks)(layout_, vectors.data(), packed_->get_weights(panel), panel.width, k_size,
                                 panel_column / lanes * lanes, lanes);
  for (int64_t k = 0; k < k_size; ++k) target[k] = vectors.data()[k * lanes + panel_column % lanes];
}

}  // namespace opweld
