// A convolution's weights and bias, packed for an indirect GEMM whose K runs over the window, then the channels.
#pragma once

#include <optional>

#include "gemm/packed_matrix.h"
#include "ops/matmul/post_ops.h"

namespace opweld {

class Filters {
 public:
  enum class Method { f32, paired, int16 };

  // The offsets are those of an IndirectionBuffer. Without row_offsets, pixels are `stride` apart.
  struct Input {
    const float* data;
    int64_t stride;
    const int64_t *row_offsets, *k_offsets;
    int64_t channel_stride = 1;
  };

  // `weights` is [filters, channels per group, window...]. Methods other than f32 require contiguous channels.
  // They are requests: with groups, or weights that they cannot represent, the method is f32.
  Filters(const Tensor& weights, const Tensor& bias, int64_t groups, Method method = Method::f32);

  const PackedMatrix& matrix() const { return *matrix_; }
  int64_t columns() const { return matrix_->columns(); }
  int64_t k() const { return matrix_->k(); }
  const std::vector<PackedMatrix::Panel>& panels() const { return matrix_->panels(); }
  // The input channels that one panel reads. Small groups are merged to fill a vector, so it can exceed a group's.
  int64_t channels() const { return channels_; }
  // Includes the zeros that pad the panels.
  int64_t weight_count() const { return weight_count_; }
  bool packs_rows() const { return bool(matrix_->format().pack_rows); }

  // Whether the first two of `panels` can share one register tile: see simd::ResidentGemmArgs::narrow_panel.
  bool can_join_panels(Range panels) const;

  // Computes `panels` for the output `pixels`, the first of which is at `target`.
  void multiply(const Input& input, Range pixels, Range panels, float* target, int64_t stride,
                const Epilogue& epilogue) const;

 private:
  void multiply_merged(const MatmulArgs& args, int64_t panel) const;
  void multiply_resident(const MatmulArgs& args, Range panels) const;

  int64_t channels_, weight_count_ = 0, merged_groups_ = 1;
  bool is_resident_;                               // whether the weights are small enough for multiply_resident
  std::optional<PackedMatrix> matrix_, unmerged_;  // the second is the fallback for merged groups
};

}  // namespace opweld
