// The GEMV path of PackedMatrix. It splits the panels into equal streams, and each task reads a range of every stream.
#include "gemm/packed_matrix.h"
#include "runtime/scratch.h"

namespace opweld {

using simd::kGemvStreams;

bool PackedMatrix::should_use_gemv(int64_t rows) const { return rows == 1 && format_.gemv_ukernel && !panels_.empty(); }

void PackedMatrix::accumulate_gemv(const void* row, const int64_t* panels, int count, float* const* targets) const {
  const int64_t columns = panels_[panels[0]].columns.size();
  const auto is_full = [&](int64_t panel) { return panels_[panel].columns.size() == format_.nr; };
  if (count > 1 && (count < kGemvStreams || !std::all_of(panels, panels + count, is_full))) {
    for (int stream = 0; stream < count; ++stream) accumulate_gemv(row, panels + stream, 1, targets + stream);
    return;
  }
  for (size_t index = 0; index < blocks_.size(); ++index) {
    const Block& block = blocks_[index];
    simd::GemvArgs gemv{
        block.k_range.size(), int(columns), count,
        static_cast<const float*>(row) + (packed_row_stride_ ? block.packed_row_offset : block.k_range.first)};
    for (int stream = 0; stream < count; ++stream) {
      gemv.b[stream] = weights_.bytes + block_offsets_[panels[stream] * blocks_.size() + index];
      gemv.c[stream] = targets[stream];
    }
    format_.gemv_ukernel(gemv);
  }
}

void PackedMatrix::multiply_or_gemv(const MatmulArgs& args) const {
  if (!should_use_gemv(args.rows)) return multiply(args);
  const int64_t groups = args.gate ? 2 : 1, group_columns = columns() / groups, count = panels_.size() / groups;
  const int64_t streams_per_group = kGemvStreams / groups, stream_panels = divide_up(count, streams_per_group),
                threads = choose_thread_count(estimate_work(1));
  constexpr double kTaskOverheadPanels = 0.25;  // the streams restart
  const int64_t min_task_count = divide_up(block_offsets_.back(), get_tuning_config().gemv_task_bytes);
  const int64_t task_count = choose_tile_count(threads, 1, {stream_panels, kTaskOverheadPanels, min_task_count});
  // Reversal defeats the hardware prefetcher, so it is limited to weights that may still be in cache.
  const bool reverse =
      block_offsets_.back() <= 2 * threads * get_hardware_config().l2_cache_bytes && should_reverse_panels();
  const Scratch gates(args.gate ? group_columns : 0);
  float* const results[] = {args.gate ? gates.data() : args.c, args.c};  // by group
  const auto compute_range = [&](Range range, const void* row) {
    const auto for_each_stream = [&](auto visit) {
      for (int64_t start = 0; start + range.first < count; start += stream_panels) {
        const int64_t first = panels_[start + range.first].columns.first;
        visit(first, panels_[std::min(start + range.last, count) - 1].columns.last - first);
      }
    };
    for_each_stream([&](int64_t first, int64_t width) {
      for (int64_t group = 0; group < groups; ++group)
        bias_ ? std::copy_n(bias_.data<float>() + group * group_columns + first, width, results[group] + first)
              : std::fill_n(results[group] + first, width, 0.0f);
    });
    for (int64_t position = 0; position < range.size(); ++position) {
      int64_t panels[kGemvStreams];
      float* targets[kGemvStreams];
      int streams = 0;
      for (int64_t panel = reverse ? range.last - 1 - position : range.first + position; panel < count;
           panel += stream_panels)
        for (int64_t group = 0; group < groups; ++group, ++streams) {
          panels[streams] = group * count + panel;
          targets[streams] = results[group] + panels_[panel].columns.first;
        }
      accumulate_gemv(row, panels, streams, targets);
    }
    for_each_stream([&](int64_t first, int64_t width) {
      float* const c = args.c + first;
      if (args.gate) {
        args.gate->apply_all(gates.data() + first, width, 0, first, 1, width);
        OPWELD_SIMD(map_tile)({simd::MapKind::mul}, c, width, {c}, {gates.data() + first}, 1, width);
      }
      args.epilogue.apply_all(c, width, 0, first, 1, width);
    });
  };
  parallel_queues(task_count, estimate_work(1), [&](TaskQueue& queue) {
    const Scratch packed_row(packed_row_stride_);
    if (packed_row_stride_) pack_rows(args, {0, 1}, packed_row.data());
    for (int64_t task; queue.pop_task(task);)
      compute_range(Range{0, stream_panels}.part(task, task_count), packed_row_stride_ ? packed_row.data() : args.a);
  });
}

}  // namespace opweld
