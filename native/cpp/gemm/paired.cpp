// The guard. Besides the result, a paired sum accumulates the sums of a0 a1 and of b0 b1. With random signs those are
// random walks, so they add a rounding error of at most about kNoise * sqrt(K) * (|a0 a1| + |b0 b1|), in Euclidean
// norms. That must be a small fraction of S = sum(|a| |b|). For any clip c and level t, |a| |b| >= t min(|a|, c) - c
// max(t - |b|, 0), so S is at least a term of the row minus a term of the column, wherever their zeros are. A column of
// mostly negligible weights has no such bound. Its error must be far below its bias instead.
#include "gemm/paired.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <random>

#include "runtime/weight_journal.h"
#include "ukernels/paired.h"

namespace opweld {
namespace {

using simd::PairedPanel;
using simd::PairedRow;

constexpr float kNoise = 2.5f * 0x1p-24f;  // 14 standard deviations

constexpr float kBiasFraction = 1.0f / 16;  // of a bias, that counts toward S

bool is_safe(const PairedRow& row, const PairedPanel& panel, float noise_weight) {
  if (row.scale * (1 + row.noise) * panel.bias_sensitivity > 1) return false;
  for (int clip = 0; clip < simd::kClipCount; ++clip)
    for (int level = 0; level < simd::kLevelCount; ++level)
      if (simd::kLevels[level] * row.clipped_sums[clip] - noise_weight * row.noise >=
          panel.required_margins[clip][level])
        return true;
  return false;
}

// The magnitude of a row of weights moves to its input, which is then proportional to its contribution.
float compute_factor(double magnitude, bool negative) {
  if (!(magnitude > 0 && magnitude < INFINITY)) return 0;
  return std::ldexp(negative ? -1.0f : 1.0f, std::max(std::ilogb(magnitude * 1.25), -120));
}

struct PairedFormat {
  float tolerance;
  bool bf16;
  std::vector<float> factors;  // per k
  std::atomic<bool> is_rejected = false;
  std::atomic<int64_t> unsafe_weight_count = 0;

  float get_noise_weight(int64_t kc) const { return kNoise * std::sqrt(float(kc)) / tolerance; }
  int64_t get_row_bytes(int64_t width) const { return 4 * (bf16 ? get_hardware_config().lanes : width); }

  void pack_weights(char* target, float* weights, Range range, int64_t width, const float* bias) {
    const int64_t kc = range.size();
    PairedPanel& header = *reinterpret_cast<PairedPanel*>(target);
    if (is_rejected || !OPWELD_SIMD(balance_panel)(header, weights, &factors[range.first], kc, width,
                                                   get_noise_weight(kc), bias, kBiasFraction * kc / factors.size())) {
      is_rejected = true;
      return;
    }
    target += sizeof header;
    if (bf16)
      OPWELD_SIMD(convert_panel_to_bf16)(reinterpret_cast<float*>(target), weights, kc, width);
    else
      std::memcpy(target, weights, kc * get_row_bytes(width));
    std::memset(target + kc * get_row_bytes(width), 0,
                (simd::count_triples(kc) * simd::kTripleSize - kc) * get_row_bytes(width));
    const float nonzero_rows = kc - std::count(&factors[range.first], &factors[range.first] + kc, 0.0f);
    const PairedRow typical_row{0, std::sqrt(nonzero_rows / 3), {0.4f * nonzero_rows, 0.06f * nonzero_rows}, 1};
    if (!is_safe(typical_row, header, get_noise_weight(kc))) unsafe_weight_count += kc * width;
  }

  // After a ReLU, rows can be so sparse that it is faster to skip their zeros.
  void pack_rows(const simd::GemmArgs& gemm) const {
    if (!OPWELD_SIMD(pack_sparse_rows)(gemm))
      OPWELD_SIMD(pack_paired_rows)(gemm, &factors[gemm.first_k], get_noise_weight(gemm.kc));
  }

  void multiply_block(const simd::GemmArgs& gemm) const {
    const PairedPanel& panel = *static_cast<const PairedPanel*>(gemm.b);
    const auto get_header = [&](int64_t row) -> const PairedRow& {
      return *reinterpret_cast<const PairedRow*>(static_cast<const float*>(gemm.a) + row * gemm.a_stride);
    };
    const PairedRow& last_row = get_header(gemm.rows - 1);
    if (last_row.nonzero_count < 0 && last_row.min_margin >= panel.required_margins[0][0] &&
        last_row.max_magnitude * panel.bias_sensitivity <= 1)
      return OPWELD_SIMD(multiply_paired)(gemm, bf16);
    const float* const block_factors = &factors[gemm.first_k];
    if (last_row.nonzero_count >= 0) return OPWELD_SIMD(multiply_unpaired)(gemm, block_factors, bf16, true);

    // Returns the first row from `row` on for which is_safe equals `safe`.
    const auto find_row = [&, weight = get_noise_weight(gemm.kc)](int64_t row, bool safe) {
      while (row < gemm.rows && is_safe(get_header(row), panel, weight) != safe) ++row;
      return row;
    };
    simd::GemmArgs paired = gemm, fallback = gemm;
    paired.row_offsets = nullptr;
    fallback.a = gemm.source;
    fallback.a_stride = gemm.source_stride;
    for (int64_t done = 0, last = 0; done < gemm.rows;) {
      const int64_t first = find_row(last, true);
      last = find_row(first, false);
      if (last - first < get_tuning_config().min_paired_rows && first > done && last < gemm.rows) continue;
      if (done < first) OPWELD_SIMD(multiply_unpaired)(slice_rows(fallback, {done, first}), block_factors, bf16, false);
      if (first < last) OPWELD_SIMD(multiply_paired)(slice_rows(paired, {first, last}), bf16);
      done = last;
    }
  }

  static simd::GemmArgs slice_rows(simd::GemmArgs gemm, Range rows) {
    gemm.prefetch_address =
        static_cast<const char*>(gemm.prefetch_address) + gemm.prefetch_bytes * rows.first / gemm.rows;
    gemm.prefetch_bytes = gemm.prefetch_bytes * rows.size() / gemm.rows;
    gemm.rows = rows.size();
    gemm.c += rows.first * gemm.c_stride;
    if (gemm.epilogue.addend) gemm.epilogue.addend += rows.first * gemm.epilogue.addend_stride;
    if (gemm.row_offsets)
      gemm.row_offsets += rows.first;
    else
      gemm.a = static_cast<const float*>(gemm.a) + rows.first * gemm.a_stride;
    return gemm;
  }
};

Format make_paired_format(const std::shared_ptr<PairedFormat>& paired) {
  return {paired->bf16 ? "paired, bfloat16 storage" : "paired",
          simd::kPairedMr,
          simd::kPairedVectors * get_hardware_config().lanes,
          get_tuning_config().paired_kc,
          [=](int64_t kc, int64_t width) -> int64_t {
            return round_up(
                sizeof(PairedPanel) + simd::count_triples(kc) * simd::kTripleSize * paired->get_row_bytes(width), 64);
          },
          [=](const simd::GemmArgs& gemm) { paired->multiply_block(gemm); },
          [=](char* target, char* weights, Range k_range, int64_t width, const float* bias) {
            paired->pack_weights(target, reinterpret_cast<float*>(weights), k_range, width, bias);
          },
          [](int64_t kc) -> int64_t { return simd::kRowHeaderFloats + simd::count_triples(kc) * simd::kTripleSize; },
          [=](const simd::GemmArgs& gemm) { paired->pack_rows(gemm); }};
}

std::vector<float> compute_factors(PackedMatrix& matrix, const std::vector<Tensor>& parts) {
  const auto& panels = matrix.panels();
  std::vector<float> magnitudes(panels.size() * matrix.k());
  matrix.gather_blocks(parts, [&](char*, const PackedMatrix::Panel& panel, Range k_range, char* weights) {
    OPWELD_SIMD(accumulate_row_magnitudes)(&magnitudes[(&panel - panels.data()) * matrix.k() + k_range.first],
                                           reinterpret_cast<float*>(weights), k_range.size(), panel.width);
  });
  for (size_t index = magnitudes.size() - 1; index >= size_t(matrix.k()); --index)
    magnitudes[index - matrix.k()] += magnitudes[index];
  std::minstd_rand signs;
  std::vector<float> factors;
  for (int64_t k = 0; k < matrix.k(); ++k)
    factors.push_back(compute_factor(double(magnitudes[k]) / matrix.columns(), signs() >> 15 & 1));
  return factors;
}

}  // namespace

std::optional<PackedMatrix> pack_paired(const std::vector<Tensor>& parts, PackedMatrix::Shape shape, const Tensor& bias,
                                        float tolerance, bool bf16) {
  if (shape.k == 0 || shape.columns == 0) return {};
  const std::shared_ptr<PairedFormat> paired(new PairedFormat{tolerance, bf16});
  PackedMatrix matrix(make_paired_format(paired), shape, bias);
  Tensor summary = Tensor::zeros(DType::f32, {shape.k + 1});  // the factors, and then whether the matrix is accepted
  fill_or_restore(summary, [&] {
    paired->factors = compute_factors(matrix, parts);
    matrix.pack(parts);
    std::copy_n(paired->factors.data(), shape.k, summary.data<float>());
    // The fallback, after packing the rows, costs about twice what pairing saves.
    summary.data<float>()[shape.k] = !paired->is_rejected && paired->unsafe_weight_count * 3 <= shape.k * shape.columns;
  });
  if (!summary.data<float>()[shape.k]) return {};
  paired->factors.assign(summary.data<float>(), summary.data<float>() + shape.k);
  matrix.fill_or_restore([] {});  // if `summary` was filled, so was the matrix
  return matrix;
}

}  // namespace opweld
