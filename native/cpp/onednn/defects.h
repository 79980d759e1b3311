// The known correctness defects of oneDNN's releases, and the problems that can trigger them.
// docs/onednn-kernels.md lists the upstream fixes. The conditions ignore the CPU and the thread count, so every
// machine takes, and tests, the same workarounds.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

namespace opweld::onednn {

using Version = std::array<int, 3>;  // major, minor, patch

inline bool is_in_range(Version version, Version first_affected, Version first_fixed) {
  return first_affected <= version && version < first_fixed;
}

struct MatmulProblem {
  int64_t batch_count, k;
  bool is_a_transposed;
  bool is_dense;  // both operands and the result are row-major
};

// Whether the matmul primitive may compute this float32 problem incorrectly.
inline bool has_matmul_defect(Version version, const MatmulProblem& problem) {
  // Threads that split K accumulate into buffers that have no batch axis.
  if (problem.batch_count > 1) {
    if (version < Version{3, 2, 1} && problem.is_a_transposed && problem.k >= 2048) return true;
    const bool splits_large_k = is_in_range(version, {3, 4, 0}, {3, 13, 5}) || version == Version{3, 14, 0};
    if (splits_large_k && problem.k >= 20000) return true;
  }
  // Leading dimensions and batch offsets are derived from format tags, which ignore the strides of unit axes.
  return is_in_range(version, {3, 3, 0}, {3, 14, 0}) && (!problem.is_dense || problem.k == 1);
}

struct ConvolutionAxis {
  int64_t input_size = 1, output_size = 1, kernel_size = 1, stride = 1, dilation = 1, max_padding = 0;
};

struct ConvolutionProblem {
  bool is_transposed;
  int64_t group_count, input_channels;
  ConvolutionAxis depth, height, width;
};

// Whether the BRGEMM implementations may compute this float32 convolution incorrectly.
inline bool has_convolution_defect(Version version, const ConvolutionProblem& problem) {
  const ConvolutionAxis& width = problem.width;
  const int64_t kernel_extent = (width.kernel_size - 1) * width.dilation + 1;
  // With unit strides, a transposed convolution runs on the forward kernels, with complementary padding.
  const int64_t padding = problem.is_transposed ? kernel_extent - 1 : width.max_padding;
  const auto is_strided = [](const ConvolutionAxis& axis) { return axis.stride > 1 && axis.kernel_size > 1; };

  // Blocks of the kernel's depth and height are not aligned to the stride.
  if (version < Version{3, 4, 0} && problem.is_transposed && (is_strided(problem.depth) || is_strided(problem.height)))
    return true;
  // Adjacent pixels are folded into channels, although the weights' layout or the input's width does not allow it.
  if (const int64_t factor = std::gcd(width.kernel_size, width.stride); factor > 1 && problem.group_count == 1) {
    const int64_t channels = problem.input_channels;
    if (version < Version{3, 3, 3} && channels > 8 && channels % 16 != 0) return true;
    if (version < Version{3, 6, 0} && width.input_size % factor != 0) return true;
  }
  // The register block may be shorter than the padding.
  if (version < Version{3, 6, 2} && padding > 1) return true;
  // Output columns that read only padding look up the wrong kernel.
  if (version < Version{3, 13, 3} && width.max_padding > 0 &&
      (width.max_padding >= kernel_extent || width.dilation > width.input_size))
    return true;
  // The depthwise kernel runs out of accumulator registers.
  if (is_in_range(version, {3, 3, 0}, {3, 3, 5}) && problem.group_count > 1) return true;
  // The leading dimension is wrong for an output of one column.
  return is_in_range(version, {3, 3, 0}, {3, 13, 4}) && width.output_size == 1 && width.stride > 1;
}

// Whether the BRGEMM implementation of a GRU with linear_before_reset may write past its scratchpad.
inline bool has_lbr_gru_defect(Version version, int64_t hidden_size) {
  return is_in_range(version, {3, 4, 0}, {3, 9, 0}) && hidden_size < 64;
}

}  // namespace opweld::onednn
