#include "ops/tensor/elementwise.h"

#include "ops/tensor/elementwise_reductions.h"
#include "ops/tensor/elementwise_tile.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

constexpr int64_t kSlotSize = Tile::kMaxElements + 16;  // the padding staggers the slots over the cache sets

void convert_tile(DType dtype, const TileView& target, const TileView& source, int64_t rows, int64_t columns) {
  dispatch_numeric_type(dtype, [&](auto zero) {
    for (int64_t row = 0; row < rows; ++row) {
      const auto* source_row = source.row<decltype(zero)>(row);
      float* target_row = target.row<float>(row);
      for (int64_t column = 0; column < columns; ++column)
        target_row[column] = source_row[column * source.column_stride];
    }
  });
}

void run_tile(const TileProgram& program, int register_count, const std::vector<const Tensor*>& inputs,
              const Tile& tile) {
  const int64_t width = round_up(tile.columns, 16);
  float* const scratch = get_program_scratch(program.slot_count() * kSlotSize);
  simd::Operand registers[kMaxRegisters];
  int next = 0;
  for (const Tensor* input : inputs) {
    TileView view = tile.views[next + 1];
    if (input->dtype != DType::f32 || (view.column_stride != 0 && view.column_stride != 1)) {
      const TileView gathered{reinterpret_cast<char*>(scratch + next * kSlotSize), width, 1};
      (input->dtype == DType::f32 ? copy_tile : convert_tile)(input->dtype, gathered, view, tile.rows, tile.columns);
      view = gathered;
    }
    registers[next++] = {view.row<float>(0), view.row_stride, view.column_stride == 0};
  }
  while (next < register_count) {
    const int last = program.find_group_end(next);
    const bool is_result = last + 1 == register_count;
    float* target = is_result ? tile.views[0].row<float>(0) : scratch + program.get_slot(last) * kSlotSize;
    program.run_group(next, last, registers, target, is_result ? tile.views[0].row_stride : width, tile.rows,
                      tile.columns);
    next = last + 1;
  }
}

ProgramReduction parse_reduction(const Attribute::List& fields) {
  static const std::map<std::string, Fold> folds = {
      {"reduce_sum", Fold::sum}, {"reduce_mean", Fold::sum},           {"reduce_max", Fold::max},
      {"reduce_min", Fold::min}, {"reduce_sum_square", Fold::squares}, {"reduce_l1", Fold::magnitudes}};
  const std::string& name = fields[0].text();
  check(folds.count(name), "unknown reduction '", name, "'");
  ProgramReduction reduction{folds.at(name), name == "reduce_mean", {}};
  for (const Attribute& axis : fields[5].list()) reduction.axes.push_back(axis.integer());
  return reduction;
}

}  // namespace

simd::Map parse_map(const Attribute::List& items) {
#define OPWELD_ENTRY(name, value) {#name, simd::MapKind::name},
  static const std::map<std::string, simd::MapKind> kinds = {OPWELD_BINARY_MAPS(OPWELD_ENTRY)
                                                                 OPWELD_UNARY_MAPS(OPWELD_ENTRY)};
  const std::string& name = items.at(0).text();
  check(kinds.count(name), "unknown element-wise function '", name, "'");
  return {kinds.at(name), items.at(1).real(), items.at(2).real()};
}

Tensor run_program(const std::vector<Instruction>& program, const std::vector<const Tensor*>& inputs) {
  validate_program(program, inputs);
  const TileProgram tile_program(program, inputs.size());
  const int register_count = inputs.size() + program.size();
  const auto is_read_in_place = [](const Tensor* input) { return input->dtype == DType::f32 && input->is_dense(); };
  const bool is_one_group = tile_program.find_group_end(inputs.size()) + 1 == register_count;
  const bool needs_scratch = !is_one_group || !std::all_of(inputs.begin(), inputs.end(), is_read_in_place);
  return map_tensors(
      DType::f32, inputs, program.size(),
      [&](const Tile& tile) { run_tile(tile_program, register_count, inputs, tile); },
      needs_scratch ? Tile::Size::small : Tile::Size::large);
}

KernelPtr make_elementwise(const Attributes& attributes) {
  std::vector<Instruction> program;
  ProgramReductions reductions;
  for (const Attribute& item : attributes["program"].list()) {
    const Attribute::List& fields = item.list();
    const int x = fields.at(3).integer(), y = fields.at(4).integer();
    if (fields.size() > 5) {
      reductions[program.size()] = parse_reduction(fields);
      program.push_back({{simd::MapKind::identity}, x, x});
    } else {
      const simd::Map map = parse_map(fields);
      program.push_back({map, x, is_binary(map) ? y : x});
    }
  }
  return make_function_kernel(Layout::strided, Layout::strided, [program, reductions](Call& call) {
    std::vector<const Tensor*> inputs;
    for (const Tensor& input : call.inputs) inputs.push_back(&input);
    call.output() = run_program(program, reductions, inputs);
  });
}

static const KernelFactory elementwise("elementwise", make_elementwise);

}  // namespace opweld
