// A convolution as an indirect GEMM with a DotMatrix: each output pixel is a row, read in place from a padded,
// channels-last image.
#pragma once

#include "gemm/packed_matrix.h"
#include "ops/conv/indirection.h"
#include "ops/conv/window.h"
#include "ops/matmul/post_ops.h"

namespace opweld {

class DotConvolution {
 public:
  struct Input {
    Tensor image;
    IndirectionBuffer indirection;  // in bytes, with one k offset per segment

    // Describes only the rows of a.
    MatmulArgs make_matmul_args() const;
  };

  // weights, group and the window's attributes, as for Conv.
  explicit DotConvolution(const Attributes& attributes);

  // Returns the weights as [groups, segments, segment size, columns per group].
  Tensor arrange_weights(const Tensor& weights) const;
  bool is_depthwise() const { return groups_ > 1 && groups_ == shape_[0] && shape_[1] == 1; }
  Dims get_output_shape(const Dims& x) const;

  // copy(target, source) converts x to `type`. zero_points are the padding values: one for the batch, or one per image.
  // The image is readable 3 bytes past its last segment.
  Input prepare_input(const Tensor& x, DType type, const std::vector<int32_t>& zero_points,
                      Callback<const Tensor&, const Tensor&> copy) const;

 private:
  Window window_;
  Dims shape_, kernel_;
  int64_t groups_, segment_size_;
  bool merge_row_taps_;  // a row of taps that is contiguous in memory is one segment
};

}  // namespace opweld
