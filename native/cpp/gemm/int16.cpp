#include "gemm/int16.h"

#include <atomic>
#include <cmath>

#include "runtime/scratch.h"

namespace opweld {
namespace {

using simd::Int16Method;

void multiply_dequantized(simd::GemmArgs gemm) {
  const Scratch weights(gemm.kc * gemm.b_stride);
  OPWELD_SIMD(dequantize_int16_panel)(weights.data(), static_cast<const int32_t*>(gemm.b), gemm.kc, gemm.b_stride);
  gemm.b = weights.data();
  OPWELD_SIMD(multiply_panel)(gemm);
}

Format make_int16_format(Int16Method method, bool uses_gemv) {
  constexpr const char* kNames[] = {"int16", "int16 VNNI", "plain, int16 storage"};
  constexpr int kMaxKc = 6 * simd::kInt16GroupSize;  // a block of AVX2's weights stays in L1
  static_assert(kMaxKc <= simd::kMaxInt16Groups * simd::kInt16GroupSize);
  Format format{kNames[static_cast<int>(method)], simd::get_int16_mr(method), simd::get_nr(active_isa()), kMaxKc};
  format.kr = simd::kInt16GroupSize;
  format.get_block_bytes = [](int64_t kc, int64_t width) {
    return round_up(4 * simd::get_int16_panel_words(kc, width), 64);
  };
  format.pack_weights = [=](char* target, char* weights, Range k_range, int64_t width, const float*) {
    OPWELD_SIMD(quantize_int16_panel)(reinterpret_cast<int32_t*>(target), reinterpret_cast<float*>(weights),
                                      k_range.size(), width, method);
  };
  if (method == Int16Method::dequantized) {
    format.gemm_ukernel = multiply_dequantized;
    return format;
  }
  format.get_packed_row_floats = [](int64_t kc) -> int64_t {
    return sizeof(simd::Int16Row) / 4 + simd::get_padded_k(kc) / 2;
  };
  format.pack_rows = [=](const simd::GemmArgs& gemm) { OPWELD_SIMD(quantize_int16_rows)(gemm, method); };
  format.gemm_ukernel = [=](const simd::GemmArgs& gemm) { OPWELD_SIMD(multiply_int16_panel)(gemm, method); };
  if (!uses_gemv) return format;
  format.gemv_ukernel = OPWELD_SIMD(multiply_int16_vector);
  // The next layer's quantization magnifies a difference in the last bit, so one row must round as in a batch.
  format.fuses_post_ops = false;
  format.fuses_addend = true;
  return format;
}

bool has_finite_scales(PackedMatrix& matrix) {
  std::atomic<bool> is_finite = true;
  matrix.for_each_block([&](char* block, const PackedMatrix::Panel& panel, Range k_range) {
    for (int64_t k = 0; k < k_range.size(); k += simd::kInt16GroupSize) {
      const float* const scales = reinterpret_cast<float*>(block) + simd::get_int16_panel_words(k, panel.width);
      if (std::any_of(scales, scales + panel.width, [](float scale) { return std::isnan(scale); })) is_finite = false;
    }
  });
  return is_finite;
}

}  // namespace

Int16Method select_int16_method() {
  const Isa isa = active_isa();
  const bool has_vnni =
      isa != Isa::baseline && cpu_has(isa == Isa::avx512 ? Extension::avx512_vnni : Extension::avx2_vnni);
  return has_vnni ? Int16Method::vnni : Int16Method::paired;
}

std::optional<PackedMatrix> pack_int16(const std::vector<Tensor>& parts, PackedMatrix::Shape shape, const Tensor& bias,
                                       Int16Method method, bool uses_gemv) {
  if (shape.k == 0) return {};
  PackedMatrix matrix(make_int16_format(method, uses_gemv), shape, bias);
  matrix.pack(parts);
  if (!has_finite_scales(matrix)) return {};
  return matrix;
}

}  // namespace opweld
