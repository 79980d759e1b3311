// The arguments of every GEMM micro-kernel, and the float32 micro-kernels.
#pragma once

#include "ukernels/epilogue.h"

namespace opweld::simd {

// The float32 register tile is mr x nr: 24 accumulators with 32 registers (AVX-512, NEON), and 12 with 16.
constexpr int kMaxMr = 6;
constexpr int get_nr(Isa isa) { return get_lane_count(isa) * (get_register_count(isa) / 8); }

// c[rows, columns] = epilogue(a[rows, kc] * b[kc, columns] + bias), where b is one block of one panel.
struct GemmArgs {
  int64_t rows, kc;
  int columns;  // at most nr
  const void* a;
  int64_t a_stride;
  const void* b;  // each row is readable up to a multiple of the vector size
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  const float* bias = nullptr;  // per column, and readable in whole vectors
  bool accumulate = false;      // adds to c instead of the bias
  Epilogue epilogue = {};
  // An indirect GEMM reads element k of row r at a[row_offsets[r] + k_offsets[k]]. Without row_offsets, rows are
  // a_stride apart. With k_offsets, kc is positive and b is dense.
  const int64_t *row_offsets = nullptr, *k_offsets = nullptr;
  const void* prefetch_address = nullptr;  // prefetched evenly during the call
  int64_t prefetch_bytes = 0;
  int64_t first_row = 0, first_column = 0, first_k = 0, group = 0;  // the position in the whole matmul
  const void* source = nullptr;  // if `a` holds packed rows: the unpacked a, and its stride
  int64_t source_stride = 0;
};

// For a micro-kernel whose format has parameters.
template <class Params>
struct GemmArgsWith : GemmArgs {
  const Params* params;
};

// A GEMV is bound by memory, and a core fetches several distant streams faster than one.
constexpr int kGemvStreams = 4;

// c[stream] += a * b[stream], for one row and one block of 1 or kGemvStreams panels.
struct GemvArgs {
  int64_t kc;
  int columns, streams;
  const void* a;
  const char* b[kGemvStreams];
  float* c[kGemvStreams];
};

template <Isa>
void multiply_panel(const GemmArgs& gemm);

// For weights from convert_panel_to_bf16. It does not support k_offsets.
template <Isa>
void multiply_bf16_panel(const GemmArgs& gemm);

template <Isa>
void multiply_vector(const GemvArgs& gemm, bool bf16);

// Rounds [kc, width] weights to bfloat16. Each pair of vectors is stored in the low and high 16 bits of one.
template <Isa>
void convert_panel_to_bf16(float* target, const float* weights, int64_t kc, int64_t width);

constexpr int64_t get_bf16_row_stride(int64_t width, int lanes) { return (width / lanes + 1) / 2 * lanes; }

}  // namespace opweld::simd
