#include "ops/tensor/elementwise_reductions.h"

#include "ops/tensor/elementwise_tile.h"
#include "runtime/tiling.h"

namespace opweld {
namespace {

constexpr int64_t kTileElements = 4096, kMaxTileElements = 32768;
constexpr int64_t kMinInnerSize = 16, kMinTileColumns = 64, kMaxTileColumns = 512;
// A pipelined tile is read twice and stores nothing else, so it need only stay in L2.
constexpr int64_t kPipelinedTileElements = 16384, kMaxPipelinedRows = 1024;

// A program with the shape of each register for one request.
struct ShapedProgram {
  const std::vector<Instruction>& instructions;
  const ProgramReductions& reductions;
  const std::vector<const Tensor*>& inputs;
  std::vector<Dims> shapes = {};

  int input_count() const { return inputs.size(); }
  int register_count() const { return inputs.size() + instructions.size(); }
  const Instruction& get_instruction(int index) const { return instructions[index - input_count()]; }
  const ProgramReduction* find_reduction(int index) const {
    const auto entry = reductions.find(index - input_count());
    return entry == reductions.end() ? nullptr : &entry->second;
  }

  void infer_shapes() {
    for (const Tensor* input : inputs) shapes.push_back(input->dims);
    for (const Instruction& instruction : instructions) {
      Dims shape = broadcast_shapes(shapes[instruction.x], shapes[instruction.y]);
      if (const ProgramReduction* reduction = find_reduction(shapes.size()))
        for (int64_t axis : reduction->axes) shape[normalize_axis(axis, shape.size())] = 1;
      shapes.push_back(shape);
    }
  }
};

Tensor compute_reduction(const Tensor& x, const ProgramReduction& reduction) {
  unsigned axis_mask = 0;
  for (int64_t axis : reduction.axes) axis_mask |= 1u << normalize_axis(axis, x.rank());
  const Tensor source = x.dtype == DType::f32 ? x : run_program({{{simd::MapKind::identity}, 0, 0}}, {&x});
  const Tensor result = reduce(source, axis_mask, reduction.fold);
  if (!reduction.is_mean || result.size() == 0) return result;
  const Tensor count = Tensor::empty(DType::f32, {});
  *count.data<float>() = x.size() / result.size();
  return run_program({{{simd::MapKind::div}, 0, 1}}, {&result, &count});
}

// Computes register `last` from the registers that are stored in `tensors`.
Tensor run_stage(const ShapedProgram& program, const std::vector<const Tensor*>& tensors, int last) {
  RegisterSet is_live;
  is_live[last] = true;
  for (int index = last; index >= 0; --index)
    if (is_live[index] && !tensors[index])
      is_live.set(program.get_instruction(index).x).set(program.get_instruction(index).y);
  std::vector<const Tensor*> inputs;
  std::vector<Tensor> references;  // prevent the reuse of memory that a later stage reads
  int renumbered[kMaxRegisters];
  for (int index = 0; index < last; ++index)
    if (is_live[index] && tensors[index]) {
      renumbered[index] = inputs.size();
      inputs.push_back(tensors[index]);
      if (last + 1 < program.register_count()) references.push_back(*tensors[index]);
    }
  std::vector<Instruction> stage;
  for (int index = 0; index <= last; ++index)
    if (is_live[index] && !tensors[index]) {
      const auto& [map, x, y] = program.get_instruction(index);
      renumbered[index] = inputs.size() + stage.size();
      stage.push_back({map, renumbered[x], renumbered[y]});
    }
  return run_program(stage, inputs);
}

// Stores each register that is reduced or broadcast, and fuses the instructions between those.
Tensor run_in_stages(const ShapedProgram& program) {
  const int register_count = program.register_count();
  RegisterSet is_stored;
  is_stored[register_count - 1] = true;
  for (int index = 0; index < register_count; ++index) {
    const bool is_input = index < program.input_count(), is_reduction = program.find_reduction(index);
    if (is_input || is_reduction) is_stored[index] = true;
    if (is_input) continue;
    for (int operand : {program.get_instruction(index).x, program.get_instruction(index).y})
      if (is_reduction || program.shapes[operand] != program.shapes[index]) is_stored[operand] = true;
  }
  if (is_stored.count() > Tile::kMaxTensors) is_stored.set();  // a stage could exceed the input limit
  std::vector<Tensor> results(register_count);
  std::vector<const Tensor*> tensors = program.inputs;
  tensors.resize(register_count);
  for (int index = program.input_count(); index < register_count; ++index) {
    if (!is_stored[index]) continue;
    const ProgramReduction* reduction = program.find_reduction(index);
    results[index] = reduction ? compute_reduction(*tensors[program.get_instruction(index).x], *reduction)
                               : run_stage(program, tensors, index);
    tensors[index] = &results[index];
  }
  return results.back();
}

// Views all tensors as [outer, length, inner], where `length` is reduced. A tile holds several complete reductions:
// one per row if inner is 1, and otherwise one per column.
class TiledReduction {
 public:
  explicit TiledReduction(const ShapedProgram& program) : program_(program) {}

  // An empty tensor if the shapes or strides do not allow one pass.
  Tensor try_run() {
    if (!choose_view() || !bind_inputs()) return {};
    const Dims& result_shape = program_.shapes.back();
    const bool is_reduced = is_reduced_[program_.register_count() - 1];
    if (result_shape != (is_reduced ? reduced_shape_ : shape_)) return {};
    const Tensor result = can_overwrite_input_ && !is_reduced
                              ? *main_input_
                              : Tensor::allocate_in_order(DType::f32, result_shape, order_);
    const TileProgram tile_program(program_.instructions, program_.input_count(), is_reduced_);
    const int64_t item_count = is_row_wise() ? outer_ : inner_, tiles_per_slab = divide_up(item_count, tile_items_);
    const int64_t work = shape_.product() * program_.instructions.size();
    const bool is_pipelined = can_pipeline();
    parallel_for((is_row_wise() ? 1 : outer_) * tiles_per_slab, work, [&](int64_t begin, int64_t end) {
      bool has_sums = false;
      for (int64_t tile = begin; tile < end; ++tile) {
        const int64_t first = tile % tiles_per_slab * tile_items_, count = std::min(tile_items_, item_count - first);
        const bool computes_next_sums = is_pipelined && tile + 1 < end && first + 2 * count <= item_count;
        run_tile(tile_program, result, is_row_wise() ? first : tile / tiles_per_slab, is_row_wise() ? 0 : first, count,
                 has_sums, computes_next_sums);
        has_sums = computes_next_sums;
      }
    });
    return result;
  }

 private:
  bool is_row_wise() const { return inner_ == 1; }

  // Whether the program is x * f(sum of squares of x), along rows. A tile's last instruction can then run in one loop
  // with the next tile's first, so that reads and writes of memory overlap.
  bool can_pipeline() const {
    const ProgramReduction* reduction = program_.find_reduction(program_.input_count());
    const auto& [map, x, y] = program_.instructions.back();
    return is_row_wise() && reduction && reduction->fold == Fold::squares && map.kind == simd::MapKind::mul &&
           std::min(x, y) == program_.instructions[0].x && std::max(x, y) >= program_.input_count() &&
           is_reduced_[std::max(x, y)];
  }

  bool choose_view() {
    const auto& shapes = program_.shapes;
    const int first_reduction = program_.input_count() + program_.reductions.begin()->first;
    shape_ = shapes[program_.get_instruction(first_reduction).x];
    reduced_shape_ = shapes[first_reduction];
    for (int index = 0; index < program_.register_count(); ++index) {
      const Dims& shape = shapes[index];
      if (shape.size() > shape_.size()) return false;
      is_reduced_[index] = true;
      for (int axis = 0, offset = shape_.size() - shape.size(); axis < int(shape.size()); ++axis) {
        if (shape[axis] != 1 && shape[axis] != shape_[offset + axis]) return false;
        if (shape[axis] != 1 && reduced_shape_[offset + axis] == 1) is_reduced_[index] = false;
      }
      if (program_.find_reduction(index) &&
          (shape != reduced_shape_ || shapes[program_.get_instruction(index).x] != shape_))
        return false;
    }
    for (const Tensor* input : program_.inputs)
      if (!main_input_ && input->dims == shape_ && input->is_compact()) main_input_ = input;
    if (!main_input_ || shape_.product() == 0) return false;
    can_overwrite_input_ = main_input_->is_reusable();
    order_ = main_input_->memory_order();
    for (int64_t axis : order_) {
      const bool is_reduced_axis = reduced_shape_[axis] != shape_[axis];
      if (is_reduced_axis && inner_ > 1) return false;
      (is_reduced_axis ? length_ : length_ > 1 ? inner_ : outer_) *= shape_[axis];
    }
    tile_items_ = is_row_wise() ? std::max<int64_t>(kTileElements / length_, 1)
                                : std::clamp(kTileElements / length_ / 16 * 16, kMinTileColumns, kMaxTileColumns);
    if (can_pipeline()) tile_items_ = std::clamp<int64_t>(kPipelinedTileElements / length_, 1, kMaxPipelinedRows);
    return length_ > 1 && tile_items_ * length_ <= kMaxTileElements && (is_row_wise() || inner_ >= kMinInnerSize);
  }

  bool bind_inputs() {
    for (const Tensor* input : program_.inputs) {
      auto view = input->broadcast_to(shape_).transposed(order_).try_reshape({outer_, length_, inner_});
      if (!view || input->dtype != DType::f32) return false;
      const int64_t column_stride = view->strides[is_row_wise() ? 1 : 2];
      const int64_t item_stride = view->strides[is_row_wise() ? 0 : 2];
      if (column_stride != 0 && column_stride != 1) return false;
      if (is_reduced_[views_.size()] && is_row_wise() && outer_ > 1 && item_stride != 0 && item_stride != 1)
        return false;
      if (input->dims == shape_ && !input->transposed(order_).is_dense()) return false;  // it may be reduced
      views_.push_back(std::move(*view));
    }
    return true;
  }

  // The tile starts at [outer, 0, inner], and holds `count` reductions. If can_pipeline(), a tile may compute the
  // sums of squares of the next one.
  void run_tile(const TileProgram& tile_program, const Tensor& result, int64_t outer, int64_t inner, int64_t count,
                bool has_sums, bool computes_next_sums) const {
    const int64_t rows = is_row_wise() ? count : length_, columns = is_row_wise() ? length_ : count;
    // A slot has separate memory for a reduced register, because a tile cannot overwrite an operand that it broadcasts.
    const int64_t reduced_size = round_up(tile_items_, 16);
    const int64_t slot_size = reduced_size + round_up(tile_items_ * length_, 16) + 16;
    float* const scratch = get_program_scratch(tile_program.slot_count() * slot_size + reduced_size);
    float* const sums = scratch + tile_program.slot_count() * slot_size;
    simd::Operand registers[kMaxRegisters];
    for (size_t index = 0; index < views_.size(); ++index) {
      const Dims& strides = views_[index].strides;
      registers[index] = {views_[index].data<float>() + outer * strides[0] + inner * strides[2],
                          strides[is_row_wise() ? 0 : 1], strides[is_row_wise() ? 1 : 2] == 0};
    }
    for (int first = program_.input_count(); first < program_.register_count();) {
      const int last = tile_program.find_group_end(first);
      const bool is_result = last + 1 == program_.register_count();
      float* target = scratch + tile_program.get_slot(last) * slot_size;
      if (has_sums && first == program_.input_count()) {
        registers[first] = {sums, 1, true};
      } else if (computes_next_sums && is_result) {
        const auto [input, scale] = std::minmax(program_.instructions.back().x, program_.instructions.back().y);
        OPWELD_SIMD(scale_rows_and_reduce_next)(result.data<float>() + outer * length_, sums, registers[input].data,
                                                registers[scale].data, count, length_);
      } else if (is_reduced_[last]) {
        if (is_result) target = result.data<float>() + outer * inner_ + inner;
        compute_reduced_register(last, registers, target, count);
      } else {
        target = is_result ? result.data<float>() + outer * length_ * inner_ + inner : target + reduced_size;
        tile_program.run_group(first, last, registers, target, is_result && !is_row_wise() ? inner_ : columns, rows,
                               columns);
      }
      first = last + 1;
    }
  }

  // Such a register has one element per reduction, so it is computed as one row of `count` elements.
  void compute_reduced_register(int index, simd::Operand* registers, float* target, int64_t count) const {
    const Instruction& instruction = program_.get_instruction(index);
    const simd::Operand &x = registers[instruction.x], &y = registers[instruction.y];
    if (const ProgramReduction* reduction = program_.find_reduction(index)) {
      if (is_row_wise())
        OPWELD_SIMD(reduce_each_row)(reduction->fold, target, x.data, count, length_);
      else
        OPWELD_SIMD(reduce_each_column)(reduction->fold, target, x.data, length_, x.row_stride, count);
      const float divisor = length_;
      if (reduction->is_mean)
        OPWELD_SIMD(map_tile)({simd::MapKind::div}, target, 0, {target, 0, false}, {&divisor, 0, true}, 1, count);
    } else {
      const auto to_row = [&](const simd::Operand& operand) {
        return simd::Operand{operand.data, 0, is_row_wise() ? operand.row_stride == 0 : operand.broadcasts_columns};
      };
      OPWELD_SIMD(map_tile)(instruction.map, target, 0, to_row(x), to_row(y), 1, count);
    }
    registers[index] = {target, is_row_wise(), is_row_wise()};
  }

  const ShapedProgram& program_;
  Dims shape_, reduced_shape_, order_;
  int64_t outer_ = 1, length_ = 1, inner_ = 1, tile_items_ = 0;
  RegisterSet is_reduced_;              // has size 1 along the reduced axes
  const Tensor* main_input_ = nullptr;  // determines the memory order
  bool can_overwrite_input_ = false;
  std::vector<Tensor> views_;
};

}  // namespace

Tensor run_program(const std::vector<Instruction>& program, const ProgramReductions& reductions,
                   const std::vector<const Tensor*>& inputs) {
  if (reductions.empty()) return run_program(program, inputs);
  validate_program(program, inputs);
  ShapedProgram shaped{program, reductions, inputs};
  shaped.infer_shapes();
  Tensor result = TiledReduction(shaped).try_run();
  return result ? result : run_in_stages(shaped);
}

}  // namespace opweld
