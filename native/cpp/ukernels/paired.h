// A GEMM that replaces a third of its multiplications with additions, by Winograd's inner product:
// a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
// The last two terms are summed once per row and once per column. The sums are accurate only if a and b have similar
// magnitudes, so both are scaled by powers of two. The guard in gemm/paired.cpp selects the rows that may use it.
#pragma once

#include "ukernels/gemm.h"

namespace opweld::simd {

// Each iteration processes a triple of consecutive k, of which the first two are paired.
constexpr int kTripleSize = 3;
constexpr int64_t count_triples(int64_t kc) { return (kc + kTripleSize - 1) / kTripleSize; }
// The register tile.
constexpr int kPairedMr = 10, kPairedVectors = 2;

// For the guard's bound: the clips for scaled inputs, and the levels for scaled weights.
constexpr int kClipCount = 2, kLevelCount = 4;
constexpr float kClips[kClipCount] = {0.5f, 0.0625f}, kLevels[kLevelCount] = {0.25f, 0.5f, 0.125f, 1};

// The header of a packed row, which is padded to whole triples and whole vectors.
struct alignas(64) PairedRow {
  float correction;  // the sum of a0 a1
  float noise;       // their Euclidean norm; infinite if the row cannot be scaled, and -infinite if it is zero
  float clipped_sums[kClipCount];  // the sums of min(|a|, clip)
  float scale;
  int nonzero_count;  // of a sparse row; -1 in all rows of a block that is packed for the paired GEMM
  // Over this row and all before it: the minimum of kLevels[0] * clipped_sums[0] - noise_weight * noise, and the
  // maximum of scale * (1 + noise).
  float min_margin, max_magnitude;
};

// The header of a block of weights, which is padded to whole triples.
struct alignas(64) PairedPanel {
  float corrections[32], scales[32];  // per column
  // The maximum over the columns of clip * sum(max(level - |b|, 0)) + noise_weight * norm(b0 b1).
  float required_margins[kClipCount][kLevelCount];
  float bias_sensitivity;  // for columns bounded by their bias: error / tolerance, per unit of row magnitude
};

constexpr int kRowHeaderFloats = sizeof(PairedRow) / sizeof(float),
              kPanelHeaderFloats = sizeof(PairedPanel) / sizeof(float);

// Multiplies by one of `factors` per k, and scales each row to a mean square of about 1.
template <Isa>
void pack_paired_rows(const GemmArgs& gemm, const float* factors, float noise_weight);

template <Isa>
void multiply_paired(const GemmArgs& gemm, bool bf16);

// Packs the indices and values of each row's nonzeros. Returns false if the rows are too dense to gain from that.
template <Isa>
bool pack_sparse_rows(const GemmArgs& gemm);

// The fallback: ordinary dot products with the same panel, for unpacked rows or, with is_sparse, for sparse ones.
template <Isa>
void multiply_unpaired(const GemmArgs& args, const float* factors, bool bf16, bool is_sparse);

// Adds to magnitudes[k] the absolute weights of row k, with the panel's columns normalized.
template <Isa>
void accumulate_row_magnitudes(float* magnitudes, const float* weights, int64_t kc, int width);

// Divides the rows by `factors` and normalizes the columns, in place, and fills `header`. Returns false if that is
// inexact, or if a column holds only integers, whose products must stay exact.
template <Isa>
bool balance_panel(PairedPanel& header, float* weights, const float* factors, int64_t kc, int width, float noise_weight,
                   const float* bias, float bias_fraction);

}  // namespace opweld::simd
