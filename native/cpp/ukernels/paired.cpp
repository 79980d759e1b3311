#include "ukernels/paired.h"

#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

// In this range, neither a square nor a scaled result overflows or underflows.
OPWELD_INLINE IntVec is_scalable(Vec x) { return (x > 0x1p-100f) & (x < 0x1p100f); }

OPWELD_INLINE Vec invert_nonzero(Vec x) { return x == 0.0f ? Vec{} : 1.0f / x; }

// Returns the horizontal sums of four vectors in the first four lanes.
OPWELD_INLINE Vec sum_four_vectors(Vec a, Vec b, Vec c, Vec d) {
  const auto fold = [](Vec x, Vec y) OPWELD_INLINED {
    return shuffle(x, y, make_lane_indices() * 2) + shuffle(x, y, make_lane_indices() * 2 + 1);
  };
  Vec sums = fold(fold(a, b), fold(c, d));
  OPWELD_UNROLL
  for (int lanes = kLanes; lanes > 4; lanes /= 2) sums = fold(sums, sums);
  return sums;
}

bool is_zero(const float* row, int64_t count) {
  IntVec bits{};
  for_vectors(count, [&](int64_t offset, int lanes) { bits |= load(row + offset, lanes) != 0.0f; });
  return !is_any_lane_set(bits);
}

// Packs several rows at once, which hides the latency of their horizontal sums.
template <int kRows>
OPWELD_INLINE void pack_rows(const GemmArgs& gemm, const float* factors, float noise_weight, int64_t first_row,
                             float& min_margin, float& max_magnitude) {
  const int64_t kc = gemm.kc, padded_kc = (kc + kLanes - 1) / kLanes * kLanes;
  const float *source[kRows], *next_rows[kRows];
  float* packed[kRows];
  Vec squares[4] = {};
  OPWELD_UNROLL
  for (int row = 0; row < kRows; ++row) {
    source[row] = get_block_row(gemm, first_row + row);
    next_rows[row] = get_block_row(gemm, min(first_row + row + kRows, gemm.rows - 1));
    packed[row] = gemm.c + (first_row + row) * gemm.c_stride + kRowHeaderFloats;
    if (padded_kc < count_triples(kc) * kTripleSize) store(packed[row] + padded_kc, Vec{});
  }
  for_vectors(kc, [&](int64_t offset, int lanes) OPWELD_INLINED {
    const Vec factor = load(factors + offset, lanes);
    OPWELD_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec value = load(source[row] + offset, lanes) * factor;
      squares[row] += value * value;
      store(packed[row] + offset, value);
    }
  });
  const Vec means = sum_four_vectors(squares[0], squares[1], squares[2], squares[3]) * (1.0f / kc);
  // The power of two nearest to the root mean square.
  const Vec magnitudes = is_scalable(means) ? (Vec)((((IntVec)means >> 23) + 128) >> 1 << 23) : Vec{};
  const Vec inverses = invert_nonzero(magnitudes);
  Vec next[kRows] = {}, products[kRows] = {}, noises[kRows] = {}, clipped_sums[kRows][kClipCount] = {};
  // Backwards, since a pair may end in the following vector.
  IntVec triple_index = (make_lane_indices() + int(padded_kc)) % kTripleSize;
  for (int64_t offset = padded_kc - kLanes; offset >= 0; offset -= kLanes) {
    triple_index -= kLanes % kTripleSize;
    triple_index = triple_index < 0 ? triple_index + kTripleSize : triple_index;
    OPWELD_UNROLL
    for (int row = 0; row < kRows; ++row) {
      __builtin_prefetch(next_rows[row] + padded_kc - kLanes - offset);
      const Vec value = load(packed[row] + offset) * inverses[row];
      store(packed[row] + offset, value);
      const Vec product = triple_index == 0 ? value * shuffle(value, next[row], make_lane_indices() + 1) : Vec{};
      products[row] += product;
      noises[row] += product * product;
      next[row] = value;
      OPWELD_UNROLL
      for (int clip = 0; clip < kClipCount; ++clip) clipped_sums[row][clip] += min_vec(abs(value), splat(kClips[clip]));
    }
  }
  OPWELD_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Vec sums = sum_four_vectors(products[row], noises[row], clipped_sums[row][0], clipped_sums[row][1]);
    const float noise = magnitudes[row] > 0        ? __builtin_sqrtf(sums[1])
                        : is_zero(source[row], kc) ? -kInfinity
                                                   : kInfinity;
    PairedRow& header = reinterpret_cast<PairedRow*>(packed[row])[-1];
    header.correction = sums[0];
    header.noise = noise;
    header.scale = magnitudes[row];
    header.clipped_sums[0] = sums[2];
    header.clipped_sums[1] = sums[3];
    header.nonzero_count = -1;
    header.max_magnitude = max_magnitude = max(max_magnitude, magnitudes[row] * (1 + noise));
    header.min_margin = min_margin =
        min(min_margin, magnitudes[row] > 0 ? kLevels[0] * sums[2] - noise_weight * noise : -noise);
  }
}

// sums[row][vector] = the sum over the triples of a2 b2 + (a0 + b1)(a1 + b0)
template <int kRows, int kVectors, bool kBf16>
OPWELD_INLINE void accumulate_triples(Vec* sums, const float* a, int64_t a_stride, const float* b, int64_t steps,
                                      Prefetch& prefetch) {
  constexpr int kStride = kBf16 ? kLanes : kVectors * kLanes;
#ifdef __AVX512F__
  // In assembly, since it needs every register and this exact order; GCC would spill them.
  // Accumulators are in zmm0-19, weights in zmm20-25, a row's values in zmm26-28, and the bfloat16 mask in zmm31.
#define OPWELD_STEP(sum, b0, b1, b2)                                  \
  "vaddps %%zmm26, %%zmm" #b1 ", %%zmm29\n vaddps %%zmm27, %%zmm" #b0 \
  ", %%zmm30\n"                                                       \
  "vfmadd231ps %%zmm28, %%zmm" #b2 ", %%zmm" #sum "\n vfmadd231ps %%zmm29, %%zmm30, %%zmm" #sum "\n"
#define OPWELD_ROW(row, address, first, second)                                                              \
  ".if %c[rows] > " #row "\n vbroadcastss " address ", %%zmm26\n vbroadcastss 4" address                     \
  ", %%zmm27\n"                                                                                              \
  "vbroadcastss 8" address ", %%zmm28\n" OPWELD_STEP(first, 20, 21, 22) ".if %c[vectors] > 1\n" OPWELD_STEP( \
      second, 23, 24, 25) ".endif\n .endif\n"
#define OPWELD_WEIGHTS(k, first, second)                                                                    \
  ".if %c[bf16]\n vmovups 64 * " #k "(%[b]), %%zmm" #second "\n vpslld $16, %%zmm" #second ", %%zmm" #first \
  "\n"                                                                                                      \
  "vpandd %%zmm31, %%zmm" #second ", %%zmm" #second                                                         \
  "\n"                                                                                                      \
  ".else\n vmovups %c[bytes] * " #k "(%[b]), %%zmm" #first                                                  \
  "\n"                                                                                                      \
  ".if %c[vectors] > 1\n vmovups 128 * " #k " + 64(%[b]), %%zmm" #second "\n .endif\n .endif\n"
#define OPWELD_EACH_SUM(instruction)                            \
  ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19\n" \
  ".if \\n / 2 < %c[rows] && \\n %% 2 < %c[vectors]\n" instruction "\n .endif\n .endr\n"
  const float* lower = a + 5 * a_stride;
  // clang-format off
  asm volatile(
      OPWELD_EACH_SUM("vpxord %%xmm\\n, %%xmm\\n, %%xmm\\n")
      "vpternlogd $255, %%zmm31, %%zmm31, %%zmm31\n vpslld $16, %%zmm31, %%zmm31\n"
      ".p2align 6\n 1:\n"
      ".irp n, 0,1,2,3,4,5\n .if \\n < 3 || (%c[rows] < 8 && %c[bytes] > 64)\n"
      "prefetcht1 64 * \\n(%[next])\n .endif\n .endr\n"
      "add %[ahead], %[next]\n"
      OPWELD_WEIGHTS(0, 20, 23) OPWELD_WEIGHTS(1, 21, 24) OPWELD_WEIGHTS(2, 22, 25)
      OPWELD_ROW(0, "(%[upper])", 0, 1)
      OPWELD_ROW(1, "(%[upper], %[one], 4)", 2, 3)
      OPWELD_ROW(2, "(%[upper], %[one], 8)", 4, 5)
      OPWELD_ROW(3, "(%[upper], %[three], 4)", 6, 7)
      OPWELD_ROW(4, "(%[upper], %[two], 8)", 8, 9)
      OPWELD_ROW(5, "(%[lower])", 10, 11)
      OPWELD_ROW(6, "(%[lower], %[one], 4)", 12, 13)
      OPWELD_ROW(7, "(%[lower], %[one], 8)", 14, 15)
      OPWELD_ROW(8, "(%[lower], %[three], 4)", 16, 17)
      OPWELD_ROW(9, "(%[lower], %[two], 8)", 18, 19)
      "add $12, %[upper]\n add $12, %[lower]\n add $3 * %c[bytes], %[b]\n dec %[steps]\n jnz 1b\n"
      OPWELD_EACH_SUM("vmovups %%zmm\\n, 64 * (\\n / 2 * %c[vectors] + \\n %% 2)(%[sums])")
      : [upper] "+&r"(a), [lower] "+&r"(lower), [b] "+&r"(b), [steps] "+&r"(steps), [next] "+&r"(prefetch.next)
      : [one] "r"(a_stride), [two] "r"(2 * a_stride), [three] "r"(3 * a_stride), [ahead] "r"(prefetch.stride),
        [sums] "r"(sums), [rows] "i"(kRows), [vectors] "i"(kVectors), [bytes] "i"(4 * kStride), [bf16] "i"(+kBf16)
      : "cc", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
        "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22",
        "xmm23", "xmm24", "xmm25", "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31");
  // clang-format on
#else
  // No faster than the float32 GEMM. It makes the format testable on any CPU.
  for (int index = 0; index < kRows * kVectors; ++index) {
    const float *x = a + index / kVectors * a_stride, *y = b;
    const auto weights = [&](int k) { return load_weights<kBf16>(y + k * kStride, index % kVectors); };
    sums[index] = Vec{};
    for (int64_t step = 0; step < steps; ++step, x += kTripleSize, y += kTripleSize * kStride)
      sums[index] += x[2] * weights(2) + (x[0] + weights(1)) * (x[1] + weights(0));
  }
  prefetch.next += prefetch.stride * steps;
#endif
}

template <bool kBf16>
struct PairedTiles {
  static constexpr int kMaxVectors = kPairedVectors;
  static constexpr int get_max_mr(int) { return kPairedMr; }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void run_tiles(const GemmArgs& gemm, int64_t first_row, int64_t tile_count,
                                          Prefetch& prefetch) {
    const PairedPanel& panel = *static_cast<const PairedPanel*>(gemm.b);
    for (const int64_t steps = count_triples(gemm.kc); tile_count > 0; --tile_count, first_row += kRows) {
      const float* a = static_cast<const float*>(gemm.a) + first_row * gemm.a_stride;
      prefetch_tile<kRows, kVectors>(gemm, first_row);
      Vec paired_sums[kRows * kVectors], sums[kRows * kVectors];
      accumulate_triples<kRows, kVectors, kBf16>(paired_sums, a + kRowHeaderFloats, gemm.a_stride,
                                                 static_cast<const float*>(gemm.b) + kPanelHeaderFloats, steps,
                                                 prefetch);
      OPWELD_UNROLL
      for (int index = 0; index < kRows * kVectors; ++index) {
        const PairedRow& row = *reinterpret_cast<const PairedRow*>(a + index / kVectors * gemm.a_stride);
        const int offset = index % kVectors * kLanes;
        sums[index] = (paired_sums[index] - load(panel.corrections + offset) - row.correction) *
                      load(panel.scales + offset) * row.scale;
      }
      store_tile<kRows, kVectors>(sums, gemm, first_row);
    }
  }
};

// For one vector of columns, a normal power of two near the mean of |weight / factor|, or 0 for a column of zeros.
Vec compute_column_scales(const float* weights, const float* factors, int64_t kc, int width) {
  Vec total{};
  for (int64_t k = 0; k < kc; ++k)
    total += abs(load(weights + k * width) * (factors && factors[k] != 0 ? 1 / factors[k] : 1));
  const Vec magnitude = max_vec(total * (1.75f / kc), splat(0x1p-126f));
  return total == 0.0f ? Vec{} : (Vec)((IntVec)magnitude & 0x7f800000);
}

}  // namespace

template <Isa>
void pack_paired_rows(const GemmArgs& gemm, const float* factors, float noise_weight) {
  float min_margin = kInfinity, max_magnitude = 0;
  int64_t first_row = 0;
  for (; first_row + 4 <= gemm.rows; first_row += 4)
    pack_rows<4>(gemm, factors, noise_weight, first_row, min_margin, max_magnitude);
  for (; first_row < gemm.rows; ++first_row)
    pack_rows<1>(gemm, factors, noise_weight, first_row, min_margin, max_magnitude);
}

template <Isa>
void multiply_paired(const GemmArgs& gemm, bool bf16) {
  if (bf16) return for_each_tile<PairedTiles<true>>(gemm, count_triples(gemm.kc));
  // One tile of 8 or more rows cannot prefetch a whole panel, so two share that.
  for_each_tile<PairedTiles<false>>(gemm, count_triples(gemm.kc), gemm.rows < 8 ? 1 : 2);
}

template <Isa>
void accumulate_row_magnitudes(float* magnitudes, const float* weights, int64_t kc, int width) {
  Vec inverses[kPairedVectors];
  for (int offset = 0; offset < width; offset += kLanes)
    inverses[offset / kLanes] = invert_nonzero(compute_column_scales(weights + offset, nullptr, kc, width));
  for (int64_t k = 0; k < kc; ++k) {
    Vec total{};
    for (int offset = 0; offset < width; offset += kLanes)
      total += abs(load(weights + k * width + offset)) * inverses[offset / kLanes];
    magnitudes[k] += reduce_add_lanes(total);
  }
}

template <Isa>
bool balance_panel(PairedPanel& header, float* weights, const float* factors, int64_t kc, int width, float noise_weight,
                   const float* bias, float bias_fraction) {
  header = {};
  for (int offset = 0; offset < width; offset += kLanes) {
    const Vec magnitudes = compute_column_scales(weights + offset, factors, kc, width),
              inverses = invert_nonzero(magnitudes);
    Vec products{}, noises{}, previous{}, deficits[kLevelCount] = {};
    IntVec is_inexact{}, is_integer = magnitudes != 0.0f;
    for (int64_t k = 0; k < kc; ++k) {
      const float factor = factors[k];
      const Vec weight = load(weights + k * width + offset), value = weight * inverses * (factor != 0 ? 1 / factor : 0);
      store(weights + k * width + offset, value);
      is_inexact |= value * factor * magnitudes != weight;
      // Multiples of 1/256 count as integers, since a pass may have folded a power of two into them.
      const Vec magnitude = abs(weight);
      is_integer &= (magnitude >= 0x1p15f) | (magnitude + 0x1p15f - 0x1p15f == magnitude);
      if (k % kTripleSize == 1) {
        products += previous * value;
        noises += previous * value * (previous * value);
      }
      previous = value;
      OPWELD_UNROLL
      for (int level = 0; level < kLevelCount; ++level)
        if (factor != 0) deficits[level] += max_vec(kLevels[level] - abs(value), Vec{});
    }
    if (is_any_lane_set(is_inexact | is_integer)) return false;
    store(header.corrections + offset, products);
    store(header.scales + offset, magnitudes);
    const Vec noise = map_each_lane(noises, [](float square) { return __builtin_sqrtf(square); }) * noise_weight;
    const Vec error_budget = bias ? abs(load(bias + offset)) * bias_fraction : Vec{};
    const IntVec relies_on_bias = (error_budget > 0x1p-40f) & (magnitudes < 0x1p100f) &
                                  ((deficits[0] > 0.4f * kLevels[0] * kc) | (magnitudes < 0x1p-100f));
    header.bias_sensitivity =
        max(header.bias_sensitivity,
            reduce_max_lanes(relies_on_bias ? magnitudes * (noise_weight + noise) / error_budget : Vec{}));
    for (int clip = 0; clip < kClipCount; ++clip)
      for (int level = 0; level < kLevelCount; ++level) {
        const Vec required_margin = is_scalable(magnitudes) ? deficits[level] * kClips[clip] + noise : splat(kInfinity);
        header.required_margins[clip][level] =
            max(header.required_margins[clip][level],
                reduce_max_lanes((magnitudes == 0.0f) | relies_on_bias ? Vec{} : required_margin));
      }
  }
  return true;
}

OPWELD_INSTANTIATE(pack_paired_rows);
OPWELD_INSTANTIATE(multiply_paired);
OPWELD_INSTANTIATE(accumulate_row_magnitudes);
OPWELD_INSTANTIATE(balance_panel);

}  // namespace opweld::simd
