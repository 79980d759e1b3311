#include "ukernels/byte_dots.h"
#include "ukernels/rotated_gemm.h"
#include "ukernels/transpose.h"

namespace opweld::simd {
namespace {

constexpr int kBlockVectors = kRotationSize / kLanes;
using Block = Vec[kBlockVectors];

// These limits make every RotatedDot exact. Rotated values are close to normally distributed, so all three allow about
// the same scale. Activations are in [-kActivationZero, kActivationZero] before their zero point is added.
constexpr int kActivationZero = 112, kWeightZero = 128;
// vpmaddubsw saturates unless the sum of two adjacent weights is within this. Rounding adds up to 1.
constexpr int kMaxPairSum = 32767 / (2 * kActivationZero) - 1;
// By Cauchy-Schwarz, 16 products sum to at most 181 * 181 if both L2 norms are at most 181. Rounding adds up to 2.
constexpr float kMaxChainNorm = 178.9f;

template <int kFirst, int kCount>
OPWELD_INLINE void rotate_vectors(Block& block, const float* source, const float* factors) {
  if constexpr (kCount == 1) {
    Vec x = load(source + kFirst * kLanes) * load(factors + kFirst * kLanes);
    OPWELD_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const Vec signs = make_lane_indices() & distance ? splat(-1) : splat(1);
      x = x * signs + shuffle(x, x, make_lane_indices() ^ distance);
    }
    block[kFirst] = x;
  } else {
    constexpr int kHalf = kCount / 2;
    rotate_vectors<kFirst, kHalf>(block, source, factors);
    rotate_vectors<kFirst + kHalf, kHalf>(block, source, factors);
    OPWELD_UNROLL
    for (int index = kFirst; index < kFirst + kHalf; ++index) {
      const Vec first = block[index], second = block[index + kHalf];
      block[index] = first + second;
      block[index + kHalf] = first - second;
    }
  }
}

// Returns the smallest scale that keeps the block within the limits.
template <bool kWeights>
OPWELD_INLINE float choose_scale(const Block& block) {
  constexpr int kQuarter = kBlockVectors / 4;
  Vec peaks[2], squares[2];  // of the elements that go to the low and to the high 16-bit lanes
  OPWELD_UNROLL
  for (int half = 0; half < 2; ++half) {
    OPWELD_UNROLL
    for (int index = 0; index < kQuarter; ++index) {
      const Vec first = block[2 * half * kQuarter + index], second = block[(2 * half + 1) * kQuarter + index];
      Vec peak = max_vec(abs(first), abs(second));
      if (kWeights) peak = max_vec(peak, abs(first + second) * (127.0f / kMaxPairSum));
      peaks[half] = index ? max_vec(peaks[half], peak) : peak;
      squares[half] = (index ? squares[half] + first * first : first * first) + second * second;
    }
    OPWELD_UNROLL
    for (int distance = kRotatedChains; distance < kLanes; distance *= 2)
      squares[half] += shuffle(squares[half], squares[half], make_lane_indices() ^ distance);
  }
  const float peak = reduce_max_lanes(max_vec(peaks[0], peaks[1]));
  // Outside this range, the squares overflow or underflow, and the norm of 16 elements is bounded by their maximum.
  const float norm =
      peak > 1e-15f && peak < 1e15f ? __builtin_sqrtf(reduce_max_lanes(max_vec(squares[0], squares[1]))) : 4 * peak;
  const float scale =
      max(max(peak * (1.0f / (kWeights ? 127 : kActivationZero)), norm * (1 / kMaxChainNorm)), __FLT_MIN__);
  return scale + peak * 0;  // a NaN or an infinity reaches every element of its block
}

template <bool kWeights>
OPWELD_INLINE void quantize_block(float* target, const Block& block, float inverse_scale) {
  constexpr int kQuarter = kBlockVectors / 4;
  constexpr float kRoundingBias = 12582912;  // adding it leaves an integer in the low bits
  constexpr uint32_t kRoundingBiasBits = 0x4b400000;
  OPWELD_UNROLL
  for (int index = 0; index < kQuarter; ++index) {
    Bits k_groups = Bits{} - kRoundingBiasBits * 0x01010101u;
    OPWELD_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      const Vec biased =
          block[byte * kQuarter + index] * inverse_scale + (kRoundingBias + (kWeights ? kWeightZero : kActivationZero));
      k_groups += (Bits)biased << 8 * byte;
    }
    store(target + index * kLanes, (Vec)(kWeights ? k_groups ^ 0x80808080u : k_groups));
  }
}

// Converts one block of `size` elements in each row. Several rows are in progress, which hides the scale's latency.
template <bool kWeights>
void convert_blocks(float* target, int64_t target_stride, const float* source, int64_t source_stride, int64_t rows,
                    int64_t size, const float* factors) {
  constexpr int kBatch = 8;
  for (int64_t first = 0; first < rows; first += kBatch) {
    const int count = min<int64_t>(kBatch, rows - first);
    Block blocks[kBatch];
    float inverse_scales[kBatch];
    for (int index = 0; index < count; ++index) {
      const int64_t row = first + index;
      const float* values = source + row * source_stride;
      float padded[kRotationSize];
      if (size < kRotationSize) {
        __builtin_memset(padded, 0, sizeof padded);
        values = static_cast<const float*>(__builtin_memcpy(padded, values, size * sizeof(float)));
      }
      Block block;
      rotate_vectors<0, kBlockVectors>(block, values, factors);
      OPWELD_UNROLL
      for (int vector = 0; vector < kBlockVectors; ++vector) blocks[index][vector] = block[vector];
      const float scale = target[row * target_stride + kRotatedKGroups] = choose_scale<kWeights>(block);
      inverse_scales[index] = 1 / scale;
    }
    for (int index = 0; index < count; ++index)
      quantize_block<kWeights>(target + (first + index) * target_stride, blocks[index], inverse_scales[index]);
  }
}

// `block` holds the k-groups and the scales of kLanes columns.
OPWELD_INLINE void store_weight_block(int32_t* target, int64_t width, const IntVec* block, RotatedDot dot) {
  const int section_size = kRotatedKGroups / (get_rotated_block_rows(dot) - kRotatedBlockFloats);
  constexpr int kChainSize = kRotatedKGroups / kRotatedChains;
  for (int first = 0; first < kRotatedKGroups; first += section_size) {
    int32_t* const initial = target;
    IntVec low{}, high{};
    for (int step = first; step < first + section_size; ++step) {
      const IntVec k_groups = block[step % kChainSize * kRotatedChains + step / kChainSize];
      low -= extract_signed_byte(k_groups, 0) + extract_signed_byte(k_groups, 1);
      high -= extract_signed_byte(k_groups, 2) + extract_signed_byte(k_groups, 3);
      store(target += width, k_groups);
    }
    low *= kActivationZero;
    high *= kActivationZero;
    store(initial, dot == RotatedDot::sums_16 ? (low & 0xffff) | (IntVec)((Bits)high << 16) : low + high);
    target += width;
  }
  store(target, block[kRotatedKGroups]);
}

}  // namespace

template <Isa>
void pack_rotated_rows(const GemmArgs& gemm, const float* factors) {
  const float* const a = static_cast<const float*>(gemm.a);
  constexpr int64_t kMaxRows = 4;  // the streams of a group of rows are read together
  for (int64_t row = 0; row < gemm.rows; row += kMaxRows)
    for (int64_t k = 0; k < gemm.kc; k += kRotationSize)
      convert_blocks<false>(gemm.c + row * gemm.c_stride + k / kRotationSize * kRotatedBlockFloats, gemm.c_stride,
                            a + row * gemm.a_stride + k, gemm.a_stride, min(kMaxRows, gemm.rows - row),
                            min<int64_t>(kRotationSize, gemm.kc - k), factors + k);
}

template <Isa isa>
void pack_rotated_weights(int32_t* target, const float* weights, int64_t kc, int64_t width, const float* factors,
                          RotatedDot dot) {
  for (int64_t k = 0; k < kc; k += kRotationSize, target += get_rotated_block_rows(dot) * width)
    for (int64_t column = 0, size = min<int64_t>(kRotationSize, kc - k); column < width; column += kLanes) {
      float columns[kLanes * kRotationSize], quantized[kLanes * kRotatedBlockFloats];
      IntVec block[kRotatedBlockFloats];
      transpose<isa>(columns, kRotationSize, weights + k * width + column, width, kLanes, size);
      convert_blocks<true>(quantized, kRotatedBlockFloats, columns, kRotationSize, kLanes, size, factors + k);
      transpose<isa>(reinterpret_cast<float*>(block), kLanes, quantized, kRotatedBlockFloats, kRotatedBlockFloats,
                     kLanes);
      store_weight_block(target + column, width, block, dot);
    }
}

OPWELD_INSTANTIATE(pack_rotated_rows);
OPWELD_INSTANTIATE(pack_rotated_weights);

}  // namespace opweld::simd
