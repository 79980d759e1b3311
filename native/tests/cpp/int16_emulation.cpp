// Compiled for a vector size but without its instructions, so that the portable form of each instruction runs.
#include <vector>

#include "ukernels/int16_gemm.cpp"
#include "ukernels/int16_quantize.cpp"

using namespace opweld::simd;

extern "C" int get_panel_columns() { return get_nr(kIsa); }

// c = a * weights, for one block of one panel. The rows of `weights` are padded to whole vectors.
extern "C" void multiply_block(Int16Method method, int rows, int kc, int columns, const float* a, const float* weights,
                               float* c) {
  const int vectors = (columns + kLanes - 1) / kLanes, row_units = 1 + (2 * kc + 63) / 64;
  std::vector<IntVec> panel(get_int16_panel_words(kc, vectors));
  quantize_int16_panel<kIsa>(reinterpret_cast<int32_t*>(panel.data()), weights, kc, vectors * kLanes, method);
  std::vector<Int16Row> packed_rows(rows * row_units);
  const int64_t stride = row_units * sizeof(Int16Row) / sizeof(float);
  quantize_int16_rows<kIsa>({rows, kc, 0, a, kc, nullptr, 0, reinterpret_cast<float*>(packed_rows.data()), stride},
                            method);
  multiply_int16_panel<kIsa>({rows, kc, columns, packed_rows.data(), stride, panel.data(), 0, c, columns}, method);
}
