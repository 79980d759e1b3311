// Shared by the GEMV micro-kernels.
#pragma once

#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(stream count, vectors per stream) with compile-time constants.
template <int kVectors = get_nr(kIsa) / kLanes, class Body>
OPWELD_INLINE void dispatch_streams(const GemvArgs& gemm, Body body) {
  if constexpr (kVectors == get_nr(kIsa) / kLanes)  // a narrower panel is always alone
    if (gemm.streams > 1) return body(Constant<kGemvStreams>{}, Constant<kVectors>{});
  if constexpr (kVectors > 1)
    if (gemm.columns <= (kVectors - 1) * kLanes) return dispatch_streams<kVectors - 1>(gemm, body);
  body(Constant<1>{}, Constant<kVectors>{});
}

template <int kStreams, int kVectors, int kCount>
OPWELD_INLINE void store_streams(Vec (&sums)[kCount][kVectors], const GemvArgs& gemm) {
  OPWELD_UNROLL
  for (int stream = 0; stream < kStreams; ++stream)
    for_each_tile_vector<1, kVectors>(gemm.c[stream], 0, gemm.columns,
                                      [&](int index, float* address, int lanes) OPWELD_INLINED {
                                        store(address, load(address, lanes) + sums[stream][index], lanes);
                                      });
}

}  // namespace
}  // namespace opweld::simd
