#include "gemm/packed_matrix.h"

#include <cstring>
#include <utility>

#include "runtime/copy.h"
#include "runtime/scratch.h"
#include "runtime/weight_journal.h"

namespace opweld {

// What a thread spends on reading or packing rows, in multiplications of those rows by one panel.
constexpr double kRowReadPanels = 0.5, kRowPackingPanels = 1.5;

PackedMatrix::PackedMatrix(Format format, Shape shape, const Tensor& bias, Lifetime lifetime)
    : format_(std::move(format)), shape_(shape) {
  const int64_t segment_size = shape.segment_size ? shape.segment_size : shape.k, kr = format_.kr,
                lanes = get_hardware_config().lanes;
  const int64_t blocks_per_segment = std::max<int64_t>(divide_up(segment_size, format_.max_kc), 1);
  for (int64_t first = 0; blocks_.empty() || first < shape.k; first += segment_size)
    for (int64_t index = 0; index < blocks_per_segment; ++index) {
      const Range units = Range{0, divide_up(segment_size, kr)}.part(index, blocks_per_segment);
      const Range k_range{first + units.first * kr, first + std::min(units.last * kr, segment_size)};
      blocks_.push_back({k_range, packed_row_stride_});
      if (format_.pack_rows) packed_row_stride_ += round_up(format_.get_packed_row_floats(k_range.size()), 16);
    }
  // An odd number of cache lines, so that the rows of a tile fall into different cache sets.
  if (packed_row_stride_) packed_row_stride_ |= 16;

  // Vectors are split evenly, since a panel with few columns is slower.
  const int64_t group_columns = shape.columns / shape.groups, vectors = divide_up(group_columns, lanes);
  const int64_t panels_per_group = divide_up(vectors * lanes, format_.nr);
  for (int64_t group = 0; group < shape.groups; ++group)
    for (int64_t index = 0; index < panels_per_group; ++index) {
      const Range part = Range{0, vectors}.part(index, panels_per_group);
      const Range columns{group * group_columns + part.first * lanes,
                          group * group_columns + std::min(part.last * lanes, group_columns)};
      panels_.push_back({group, columns, part.size() * lanes, block_offsets_.back()});
      for (const Block& block : blocks_)
        block_offsets_.push_back(block_offsets_.back() +
                                 format_.get_block_bytes(block.k_range.size(), part.size() * lanes));
    }
  weights_ = Tensor::empty(DType::u8, {block_offsets_.back()}, lifetime);
  if (!bias) return;
  check(bias.dims == Dims{shape.columns}, "the bias has the shape ", bias.dims, ", not ", Dims{shape.columns});
  bias_ = Tensor::zeros(DType::f32, {shape.columns + lanes}, lifetime);
  copy_into(bias_.sliced(0, 0, shape.columns), bias);
}

PackedMatrix::PackedMatrix(const std::vector<Tensor>& parts, Lifetime lifetime)
    : PackedMatrix(make_f32_format(), get_shape(parts), {}, lifetime) {
  pack(parts);
}

PackedMatrix::Shape PackedMatrix::get_shape(const std::vector<Tensor>& parts, int64_t groups) {
  Shape shape{parts.at(0).dim(0), 0, groups};
  for (const Tensor& part : parts) {
    check(part.rank() == 2 && part.dims[0] == shape.k && part.dtype == DType::f32,
          "expected float32 weights of shape [", shape.k, ", columns]; got ", part.dtype, " weights of shape ",
          part.dims);
    shape.columns += part.dims[1];
  }
  return shape;
}

void PackedMatrix::for_each_block(Callback<char*, const Panel&, Range> fill) {
  parallel_for(panels_.size(), shape_.k * shape_.columns, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin, offset = begin * blocks_.size(); panel < end; ++panel)
      for (const Block& block : blocks_) fill(weights_.bytes + block_offsets_[offset++], panels_[panel], block.k_range);
  });
}

void PackedMatrix::gather_blocks(const std::vector<Tensor>& parts, Callback<char*, const Panel&, Range, char*> visit) {
  const DType dtype = parts[0].dtype;
  const int64_t size = get_element_size(dtype);
  for_each_block([&](char* target, const Panel& panel, Range k_range) {
    const Scratch scratch(format_.pack_weights ? k_range.size() * panel.width : 0);
    char* const weights = format_.pack_weights ? reinterpret_cast<char*>(scratch.data()) : target;
    if (panel.columns.size() < panel.width) std::memset(weights, 0, k_range.size() * panel.width * size);
    int64_t start = -panel.columns.first;  // of each part, relative to the panel's first column
    for (const Tensor& part : parts) {
      const int64_t first = std::max<int64_t>(start, 0), last = std::min(start + part.dims[1], panel.columns.size());
      const int64_t offset = k_range.first * part.strides[0] + (first - start) * part.strides[1];
      if (first < last && k_range.size())
        copy_tile(dtype, {weights + first * size, panel.width, 1},
                  {part.bytes + offset * size, part.strides[0], part.strides[1]}, k_range.size(), last - first);
      start += part.dims[1];
    }
    visit(target, panel, k_range, weights);
  });
}

void PackedMatrix::fill_or_restore(Callback<> fill) { opweld::fill_or_restore(weights_, fill); }

void PackedMatrix::pack(const std::vector<Tensor>& parts) {
  fill_or_restore([&] { pack_uncached(parts); });
}

void PackedMatrix::pack_uncached(const std::vector<Tensor>& parts) {
  gather_blocks(parts, [&](char* target, const Panel& panel, Range k_range, char* weights) {
    if (format_.pack_weights) format_.pack_weights(target, weights, k_range, panel.width, get_bias(panel));
  });
}

simd::GemmArgs PackedMatrix::make_row_args(const MatmulArgs& args, Range rows, int64_t group,
                                           const Block& block) const {
  const int64_t start = (args.row_offsets ? 0 : rows.first * args.a_stride) + group * args.group_stride +
                        (args.k_offsets ? 0 : block.k_range.first);
  simd::GemmArgs gemm{rows.size(), block.k_range.size(), 0,
                      static_cast<const char*>(args.a) + start * format_.a_element_size, args.a_stride};
  if (args.row_offsets) gemm.row_offsets = args.row_offsets + rows.first;
  if (args.k_offsets) gemm.k_offsets = args.k_offsets + block.k_range.first;
  gemm.first_row = args.first_row + rows.first;
  gemm.first_k = block.k_range.first;
  gemm.group = group;
  return gemm;
}

void PackedMatrix::pack_rows(const MatmulArgs& args, Range rows, float* packed_rows) const {
  for (const Block& block : blocks_) {
    simd::GemmArgs gemm = make_row_args(args, rows, 0, block);
    gemm.c = packed_rows + block.packed_row_offset;
    gemm.c_stride = packed_row_stride_;
    format_.pack_rows(gemm);
  }
}

void PackedMatrix::run_k_blocks(const MatmulArgs& args, const Task& task, float* c, int64_t c_stride,
                                const Epilogue& epilogue) const {
  const Panel& panel = panels_[task.panel];
  const int64_t count = blocks_.size(), row = args.first_row + task.rows.first;
  for (int64_t index = 0, offset = task.panel * count; index < count; ++index, ++offset) {
    simd::GemmArgs gemm = make_row_args(args, task.rows, panel.group, blocks_[index]);
    if (packed_row_stride_) {
      gemm.source = std::exchange(gemm.a, task.packed_rows + blocks_[index].packed_row_offset);
      gemm.source_stride = std::exchange(gemm.a_stride, packed_row_stride_);
    }
    gemm.columns = panel.columns.size();
    gemm.first_column = panel.columns.first;
    gemm.b = weights_.bytes + block_offsets_[offset];
    gemm.b_stride = panel.width;
    gemm.c = c;
    gemm.c_stride = c_stride;
    gemm.bias = get_bias(panel);
    gemm.accumulate = index > 0;
    if (format_.fuses_post_ops) gemm.epilogue = epilogue.get_register_epilogue(row, panel.columns.first);
    // The first block adds the addend, since c may alias it.
    if (index > 0) gemm.epilogue.addend = nullptr;
    if (index + 1 < count) gemm.epilogue.activation = simd::Epilogue::Activation::none;
    if (format_.fuses_addend && index + 1 == count)
      gemm.epilogue = epilogue.get_addend_epilogue(row, panel.columns.first);
    const int64_t next = index + 1 < count ? offset + 1 : task.next_panel * count;
    gemm.prefetch_address = weights_.bytes + block_offsets_[next];
    gemm.prefetch_bytes = block_offsets_[next + 1] - block_offsets_[next];
    (args.ukernel ? *args.ukernel : format_.gemm_ukernel)(gemm);
  }
  if (format_.fuses_post_ops)
    epilogue.apply_remaining(c, c_stride, row, panel.columns.first, task.rows.size(), panel.columns.size());
  else if (format_.fuses_addend)
    epilogue.apply_after_addend(c, c_stride, row, panel.columns.first, task.rows.size(), panel.columns.size());
  else
    epilogue.apply_all(c, c_stride, row, panel.columns.first, task.rows.size(), panel.columns.size());
}

void PackedMatrix::run_task(const MatmulArgs& args, const Task& task) const {
  const auto& [rows, packed_rows, panel, next_panel] = task;
  const Range columns = panels_[panel].columns;
  const int64_t stride = args.c_stride, start = (rows.first * stride + columns.first) * args.c_element_size;
  float* const c = reinterpret_cast<float*>(reinterpret_cast<char*>(args.c) + start);
  if (!args.gate) return run_k_blocks(args, task, c, stride, args.epilogue);
  const int64_t second = panel + panels_.size() / 2, width = columns.size();
  const Scratch gates(rows.size() * width);
  run_k_blocks(args, {rows, packed_rows, panel, second}, gates.data(), width, *args.gate);
  run_k_blocks(args, {rows, packed_rows, second, next_panel}, c, stride, {});
  OPWELD_SIMD(map_tile)({simd::MapKind::mul, 0, 0}, c, stride, {c, stride, false}, {gates.data(), width, false},
                        rows.size(), width);
  args.epilogue.apply_all(c, stride, args.first_row + rows.first, columns.first, rows.size(), width);
}

// Packed rows stay in L2 while the panels stream through it.
int64_t PackedMatrix::get_mc() const {
  const TuningConfig& tuning = get_tuning_config();
  if (!packed_row_stride_) return tuning.max_mc;
  return std::clamp<int64_t>(get_hardware_config().l2_cache_bytes / 2 / (packed_row_stride_ * 4), tuning.min_mc,
                             tuning.max_mc);
}

int64_t PackedMatrix::estimate_weight_read_rows() const {
  return block_offsets_.back() > get_hardware_config().l2_cache_bytes ? 8 : 4;
}

int64_t PackedMatrix::estimate_work(int64_t rows) const {
  return (rows + estimate_weight_read_rows()) * shape_.columns * shape_.k / 16;
}

// A matrix that is reused immediately, as in a recurrent layer, starts with the panels that are still in cache.
bool PackedMatrix::should_reverse_panels() const {
  thread_local const PackedMatrix* last_forward_matrix = nullptr;
  return std::exchange(last_forward_matrix, last_forward_matrix == this ? nullptr : this) == this;
}

template <class GetNextTask>
void PackedMatrix::run_tasks(const MatmulArgs& args, const Tiling& tiling, GetNextTask get_next_task) const {
  const Range panels = tiling.panels;
  const int64_t count = panels.size(), alignment = tiling.row_alignment, tiles = divide_up(args.rows, alignment);
  // Each thread packs its own copy of the rows, which is cheaper than synchronizing and reading another core's.
  const Scratch packed_rows(packed_row_stride_ * std::min(divide_up(tiles, tiling.row_blocks) * alignment, args.rows));
  Range rows{0, 0}, block_tasks{0, 0};
  for (int64_t task; get_next_task(task);) {
    if (task < block_tasks.first || task >= block_tasks.last) {
      const int64_t block = task / count;
      const Range block_tiles = Range{0, tiles}.part(block, tiling.row_blocks);
      block_tasks = {block * count, (block + 1) * count};
      rows = {block_tiles.first * alignment, std::min(block_tiles.last * alignment, args.rows)};
      if (packed_row_stride_) pack_rows(args, rows, packed_rows.data());
    }
    int64_t panel = task - block_tasks.first, next = panel + 1 < count ? panel + 1 : 0;
    if (const int64_t partitions = tiling.reversed_partitions) {
      const Range partition = Range{0, count}.part((task * partitions + partitions - 1) / count, partitions);
      panel = partition.first + partition.last - 1 - task;
      next = std::max(panel - 1, partition.first);
    }
    run_task(args, {rows, packed_rows.data(), panels.first + panel, panels.first + next});
  }
}

void PackedMatrix::multiply_panels(const MatmulArgs& args, Range panels) const {
  if (args.rows == 0) return;
  const Tiling tiling{packed_row_stride_ ? divide_up(args.rows, get_mc()) : 1, 1, panels};
  run_tasks(args, tiling, [next = int64_t{0}, count = tiling.row_blocks * panels.size()](int64_t& task) mutable {
    task = next++;
    return task < count;
  });
}

void PackedMatrix::multiply(const MatmulArgs& args) const {
  const int64_t panel_count = panels_.size() / (args.gate ? 2 : 1), tiles = divide_up(args.rows, format_.mr);
  if (panel_count == 0 || tiles == 0) return;
  const int64_t work = estimate_work(args.rows), threads = choose_thread_count(work);
  const TiledAxis row_axis{tiles, double(estimate_weight_read_rows()) / format_.mr, divide_up(args.rows, get_mc())};
  // A thread that has whole row blocks reads the rows that it wrote in the previous step.
  const TiledAxis panel_axis{row_axis.min_tile_count < threads ? panel_count : 1,
                             packed_row_stride_ ? kRowPackingPanels : kRowReadPanels};
  const int64_t row_blocks = choose_partition(threads, 1, row_axis, panel_axis).row_tile_count;
  const Tiling tiling{
      row_blocks, format_.mr, {0, panel_count}, should_reverse_panels() && row_blocks == 1 ? threads : 0};
  parallel_queues(row_blocks * panel_count, work, [&](TaskQueue& queue) {
    run_tasks(args, tiling, [&](int64_t& task) { return queue.pop_task(task); });
  });
}

}  // namespace opweld
