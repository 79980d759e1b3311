#include "ukernels/bytes.h"
#include "ukernels/float_tiles.h"
#include "ukernels/gemv.h"

namespace opweld::simd {
namespace {

template <bool kBf16>
struct PackedWeights {
  using Args = GemmArgs;
  static OPWELD_INLINE Vec load_vector(const GemmArgs&, const float* row, int64_t, int vector) {
    return load_weights<kBf16>(row, vector);
  }
};

// One stream has few accumulators, so it is split into partial sums that hide the FMA latency.
template <bool kBf16, int kStreams, int kVectors>
OPWELD_INLINE void multiply_streams(const GemvArgs& gemm) {
  constexpr int kPartialSums = kGemvStreams / kStreams;
  constexpr int64_t kStride = kBf16 ? get_bf16_row_stride(kVectors * kLanes, kLanes) : kVectors * kLanes;
  const float* const a = static_cast<const float*>(gemm.a);
  Vec sums[kGemvStreams][kVectors] = {};
  const auto accumulate = [&](int partial, int64_t k) OPWELD_INLINED {
    OPWELD_UNROLL
    for (int index = 0; index < kStreams * kVectors; ++index) {
      const float* const b = reinterpret_cast<const float*>(gemm.b[index / kVectors]) + k * kStride;
      sums[partial + index / kVectors][index % kVectors] += a[k] * load_weights<kBf16>(b, index % kVectors);
    }
  };
  int64_t k = 0;
  for (; k + kPartialSums <= gemm.kc; k += kPartialSums) {
    OPWELD_UNROLL
    for (int partial = 0; partial < kPartialSums; ++partial) accumulate(partial, k + partial);
  }
  for (; k < gemm.kc; ++k) accumulate(0, k);
  OPWELD_UNROLL
  for (int index = kVectors; index < kPartialSums * kVectors; ++index)
    sums[0][index % kVectors] += sums[index / kVectors][index % kVectors];
  store_streams<kStreams>(sums, gemm);
}

}  // namespace

template <Isa>
void multiply_panel(const GemmArgs& gemm) {
  if (gemm.k_offsets) return for_each_tile<FloatTiles<PackedWeights<false>, true>>(gemm, gemm.kc);
  for_each_tile<FloatTiles<PackedWeights<false>>>(gemm, gemm.kc);
}

template <Isa>
void multiply_bf16_panel(const GemmArgs& gemm) {
  GemmArgs bf16_args = gemm;
  bf16_args.b_stride = get_bf16_row_stride(gemm.b_stride, kLanes);
  for_each_tile<FloatTiles<PackedWeights<true>>>(bf16_args, gemm.kc);
}

template <Isa>
void multiply_vector(const GemvArgs& gemm, bool bf16) {
  dispatch_streams(gemm, [&](auto streams, auto vectors) {
    bf16 ? multiply_streams<true, streams.value, vectors.value>(gemm)
         : multiply_streams<false, streams.value, vectors.value>(gemm);
  });
}

template <Isa>
void convert_panel_to_bf16(float* target, const float* weights, int64_t kc, int64_t width) {
  for (; kc > 0; --kc, weights += width)
    for (int64_t column = 0; column < width; column += 2 * kLanes, target += kLanes) {
      const Bits high = column + kLanes < width ? to_bfloat16(load(weights + column + kLanes)) : Bits{};
      store(target, (Vec)(to_bfloat16(load(weights + column)) | high << 16));
    }
}

OPWELD_INSTANTIATE(multiply_panel);
OPWELD_INSTANTIATE(multiply_bf16_panel);
OPWELD_INSTANTIATE(multiply_vector);
OPWELD_INSTANTIATE(convert_panel_to_bf16);

}  // namespace opweld::simd
