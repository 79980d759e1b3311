#include "ops/conv/filters.h"

#include "gemm/int16.h"
#include "gemm/paired.h"
#include "ops/conv/window.h"
#include "runtime/copy.h"
#include "runtime/scratch.h"
#include "ukernels/quantize.h"
#include "ukernels/resident_gemm.h"

namespace opweld {
namespace {

PackedMatrix pack_f32(const Tensor& weights, const Tensor& bias, int64_t groups) {
  PackedMatrix matrix(make_f32_format(), PackedMatrix::get_shape({weights}, groups), bias);
  matrix.pack({weights});
  return matrix;
}

// Each filter also reads, with zero weights, the channels of the groups that are merged with its own.
Tensor make_block_diagonal(const Tensor& weights, int64_t channels, int64_t groups, int64_t merged_groups) {
  const int64_t taps = weights.dims[0] / channels, columns = weights.dims[1];
  const Dims shape{taps, merged_groups, channels, groups / merged_groups, merged_groups, columns / groups};
  const Tensor result = Tensor::zeros(DType::f32, shape);
  const Tensor grouped = reshape_tensor(weights, Dims{taps, 1} + shape.slice(2, 6));
  for (int64_t member = 0; member < merged_groups; ++member)
    copy_into(result.sliced(1, member, 1).sliced(4, member, 1), grouped.sliced(4, member, 1));
  return reshape_tensor(result, {weights.dims[0] * merged_groups, columns});
}

}  // namespace

Filters::Filters(const Tensor& weights, const Tensor& bias, int64_t groups, Method method) {
  const int64_t columns = weights.dim(0);
  check(weights.rank() >= 2 && weights.size() > 0 && groups > 0 && columns % groups == 0,
        "expected non-empty weights of rank 2 or more whose first dimension is divisible by group=", groups,
        "; got the shape ", weights.dims);
  const Tensor rows = weights.transposed(get_channels_last_order(weights.rank()));
  const Tensor matrix_view = reshape_tensor(rows, {columns, weights.size() / columns}).transposed({1, 0});
  channels_ = weights.dims[1];
  if (method != Method::f32 && groups == 1) {
    PackedMatrix::Shape shape = PackedMatrix::get_shape({matrix_view});
    shape.segment_size = channels_;
    matrix_ = method == Method::int16 ? pack_int16({matrix_view}, shape, bias, select_int16_method(), false)
                                      : pack_paired({matrix_view}, shape, bias, kConvolutionTolerance);
  }
  if (!matrix_) matrix_ = pack_f32(matrix_view, bias, groups);
  merged_groups_ = std::clamp<int64_t>(get_hardware_config().lanes / (columns / groups), 1, groups);
  while (groups % merged_groups_) --merged_groups_;
  if (merged_groups_ > 1) {
    unmerged_ = std::move(matrix_);
    matrix_ =
        pack_f32(make_block_diagonal(matrix_view, channels_, groups, merged_groups_), bias, groups / merged_groups_);
    channels_ *= merged_groups_;
  }
  for (const PackedMatrix::Panel& panel : panels()) weight_count_ += k() * panel.width;
  is_resident_ = groups == 1 && !packs_rows() && k() <= matrix_->format().max_kc &&
                 weight_count_ * 4 <= get_hardware_config().l2_cache_bytes;
}

bool Filters::can_join_panels(Range range) const {
  if (!simd::can_join_narrow_panel(active_isa()) || range.size() < 2) return false;
  const PackedMatrix::Panel &first = panels()[range.first], &second = panels()[range.first + 1];
  return first.group == second.group && first.width < second.width;
}

void Filters::multiply_resident(const MatmulArgs& args, Range range) const {
  // The resident micro-kernel stores whole vectors only.
  if (const PackedMatrix::Panel& last = panels()[range.last - 1]; last.columns.size() < last.width) {
    --range.last;
    matrix_->multiply_panels(args, {range.last, range.last + 1});
    if (range.size() == 0) return;
  }
  for (int64_t index = range.first; index < range.last; ++index) {
    const PackedMatrix::Panel& panel = panels()[index];
    simd::ResidentGemmArgs gemm{
        {args.rows, k(), static_cast<int>(panel.width), args.a, args.a_stride, matrix_->get_weights(panel), panel.width,
         args.c + panel.columns.first, args.c_stride, matrix_->get_bias(panel), false,
         args.epilogue.get_register_epilogue(args.first_row, panel.columns.first), args.row_offsets, args.k_offsets}};
    if (can_join_panels({index, range.last})) {
      gemm.narrow_panel = static_cast<const float*>(gemm.b);
      gemm.b = matrix_->get_weights(panels()[++index]);
      gemm.columns += panels()[index].width;
    } else {
      for (; index + 1 < range.last && panels()[index + 1].width == panel.width; ++index) ++gemm.panel_count;
    }
    OPWELD_SIMD(multiply_resident_panels)(gemm);
  }
  const Range columns{panels()[range.first].columns.first, panels()[range.last - 1].columns.last};
  args.epilogue.apply_remaining(args.c + columns.first, args.c_stride, args.first_row, columns.first, args.rows,
                                columns.size());
}

// The zero weights would propagate an infinity or NaN between merged groups, so a NaN result uses unmerged_.
void Filters::multiply_merged(const MatmulArgs& args, int64_t panel) const {
  const Range columns = panels()[panel].columns;
  const int64_t width = columns.size(), count = args.rows * width;
  const Scratch scratch(count + columns.first);
  float* const results = scratch.data() + columns.first;
  MatmulArgs merged_args = args;
  merged_args.c = scratch.data();
  merged_args.c_stride = width;
  merged_args.epilogue = {};
  matrix_->multiply_panels(merged_args, {panel, panel + 1});
  simd::Range range;
  OPWELD_SIMD(update_range)(range, results, count);
  if (!range.has_nan) {
    args.epilogue.apply_all(results, width, args.first_row, columns.first, args.rows, width);
    const int64_t row_size = args.c_stride == width ? count : width;
    return OPWELD_SIMD(map_tile)({simd::MapKind::identity, 0, 0}, args.c + columns.first, args.c_stride,
                                 {results, width, false}, {}, count / row_size, row_size);
  }
  std::vector<int64_t> k_offsets;
  for (int64_t index = 0; index < k(); ++index)
    if (index % channels_ < channels_ / merged_groups_) k_offsets.push_back(args.k_offsets[index]);
  MatmulArgs unmerged_args = args;
  unmerged_args.k_offsets = k_offsets.data();
  unmerged_args.group_stride /= merged_groups_;
  unmerged_->multiply_panels(unmerged_args, {panel * merged_groups_, (panel + 1) * merged_groups_});
}

void Filters::multiply(const Input& input, Range pixels, Range panels, float* target, int64_t stride,
                       const Epilogue& epilogue) const {
  MatmulArgs args{pixels.size(), input.data, input.stride,      target,          stride,
                  epilogue,      nullptr,    input.row_offsets, input.k_offsets, channels_ * input.channel_stride,
                  pixels.first};
  // The direct micro-kernel is faster, if a window is contiguous.
  if (merged_groups_ == 1 && input.channel_stride == 1 && input.k_offsets[k() - 1] == k() - 1) args.k_offsets = nullptr;
  if (is_resident_) return multiply_resident(args, panels);
  if (merged_groups_ == 1) return matrix_->multiply_panels(args, panels);
  for (int64_t panel = panels.first; panel < panels.last; ++panel) multiply_merged(args, panel);
}

}  // namespace opweld
