#include "gemm/format.h"

namespace opweld {

Format make_f32_format() {
  Format format{"plain", simd::kMaxMr, simd::get_nr(active_isa()), get_tuning_config().f32_kc};
  format.get_block_bytes = [](int64_t kc, int64_t width) { return kc * width * 4; };
  format.gemm_ukernel = OPWELD_SIMD(multiply_panel);
  format.gemv_ukernel = [ukernel = OPWELD_SIMD(multiply_vector)](const simd::GemvArgs& gemv) { ukernel(gemv, false); };
  return format;
}

Format make_bf16_storage_format() {
  Format format = make_f32_format();
  format.name = "plain, bfloat16 storage";
  format.get_block_bytes = [](int64_t kc, int64_t width) {
    return kc * simd::get_bf16_row_stride(width, get_hardware_config().lanes) * 4;
  };
  format.pack_weights = [](char* target, char* weights, Range k_range, int64_t width, const float*) {
    OPWELD_SIMD(convert_panel_to_bf16)(reinterpret_cast<float*>(target), reinterpret_cast<float*>(weights),
                                       k_range.size(), width);
  };
  format.gemm_ukernel = OPWELD_SIMD(multiply_bf16_panel);
  format.gemv_ukernel = [ukernel = OPWELD_SIMD(multiply_vector)](const simd::GemvArgs& gemv) { ukernel(gemv, true); };
  return format;
}

}  // namespace opweld
