#include "runtime/tiling.h"

namespace opweld {
namespace {

constexpr int64_t kLargeTileElements = 16384, kMinTilesPerThread = 16;

// The common shape with its axes in memory order, and merged where every tensor allows it. At least two axes.
struct IterationSpace {
  int rank = 0, count;
  int64_t dims[Dims::kMaxRank + 2];
  int64_t strides[Dims::kMaxRank + 2][Tile::kMaxTensors];  // innermost axis first
  bool is_transposing = false;

  explicit IterationSpace(const std::vector<const Tensor*>& tensors) : count(tensors.size()) {
    const Tensor& first = *tensors[0];
    const Dims order = first.memory_order();
    for (int position = order.size() - 1; position >= 0; --position) {
      const int axis = order[position];
      if (first.dims[axis] == 1) continue;
      bool can_merge = rank > 0;
      for (int index = 0; index < count; ++index) {
        const Tensor& tensor = *tensors[index];
        const int tensor_axis = axis - (first.rank() - tensor.rank());
        strides[rank][index] = tensor_axis < 0 || tensor.dims[tensor_axis] == 1 ? 0 : tensor.strides[tensor_axis];
        can_merge = can_merge && strides[rank][index] == strides[rank - 1][index] * dims[rank - 1];
      }
      if (can_merge)
        dims[rank - 1] *= first.dims[axis];
      else
        dims[rank++] = first.dims[axis];
    }
    for (; rank < 2; ++rank) {
      dims[rank] = 1;
      std::fill_n(strides[rank], count, rank == 0);
    }
    pair_transposed_axes();
  }

  // Where a tensor is contiguous along another axis, that axis gives the tile's rows, so both sides stay in cache.
  void pair_transposed_axes() {
    for (int index = 1; index < count && !is_transposing; ++index)
      for (int axis = 1; std::abs(strides[0][index]) > 1 && axis < rank && !is_transposing; ++axis)
        if (strides[axis][index] == 1) {
          std::swap(dims[axis], dims[1]);
          std::swap(strides[axis], strides[1]);
          is_transposing = true;
        }
  }
};

// Whether each tensor is a scalar, or dense in `shape`. For small ones, an IterationSpace would dominate the cost.
bool are_flat(const std::vector<const Tensor*>& tensors, const Dims& shape) {
  return std::all_of(tensors.begin(), tensors.end(), [&](const Tensor* tensor) {
    return tensor->dims == shape ? tensor->is_dense() : tensor->dims.empty();
  });
}

// Memory for an element-wise result, without the axes that all inputs broadcast.
Tensor allocate_result(DType dtype, const Dims& shape, const std::vector<const Tensor*>& inputs) {
  for (const Tensor* input : inputs)
    if (input->dtype == dtype && input->dims == shape && input->is_reusable()) return *input;
  if (are_flat(inputs, shape)) return Tensor::empty(dtype, shape);
  Dims computed_shape = shape;
  for (int64_t& size : computed_shape) size = std::min<int64_t>(size, 1);
  const Tensor* largest = nullptr;
  int64_t max_element_count = -1;
  for (const Tensor* input : inputs) {
    int64_t element_count = 1;
    for (int axis = 0, rank_difference = shape.size() - input->rank(); axis < input->rank(); ++axis)
      if (input->dims[axis] > 1 && input->strides[axis] != 0)
        element_count *= computed_shape[rank_difference + axis] = input->dims[axis];
    if (element_count > max_element_count) {
      max_element_count = element_count;
      largest = input;
    }
  }
  return Tensor::allocate_in_order(dtype, computed_shape, largest->broadcast_to(shape).memory_order());
}

}  // namespace

void for_each_tile(const std::vector<const Tensor*>& tensors, float cost, Callback<const Tile&> visit,
                   Tile::Size tiles) {
  check(tensors.size() <= Tile::kMaxTensors, "an element-wise step takes at most ", Tile::kMaxTensors - 1,
        " inputs; got ", tensors.size() - 1);
  const int64_t size = tensors[0]->size();
  if (size == 0) return;
  if (size <= Tile::kMaxElements && are_flat(tensors, tensors[0]->dims)) {
    Tile tile;
    tile.rows = 1;
    tile.columns = size;
    for (size_t index = 0; index < tensors.size(); ++index)
      tile.views[index] = {tensors[index]->bytes, 0, index == 0 || tensors[index]->dims == tensors[0]->dims};
    return visit(tile);
  }
  const IterationSpace space(tensors);
  const int64_t work = size * cost;
  // A tile ends at the edge of an axis, so tiles differ in size, and each thread needs several.
  const int64_t thread_count = choose_thread_count(work), block_count = divide_up(size, Tile::kMaxElements);
  const int64_t tile_count = choose_tile_count(thread_count, 1, {block_count, 0, kMinTilesPerThread * thread_count});
  const int64_t balanced_elements = block_count / tile_count * Tile::kMaxElements;
  const int64_t elements = tiles == Tile::Size::small
                               ? Tile::kMaxElements
                               : std::clamp(balanced_elements, Tile::kMaxElements, kLargeTileElements);
  const int64_t max_columns =
      std::max<int64_t>(elements == kLargeTileElements ? 128 : 64, elements / space.dims[1] / 16 * 16);
  const int64_t columns = std::min(space.dims[0], space.is_transposing ? max_columns : elements);
  const int64_t rows = std::min(space.dims[1], elements / round_up(columns, 16));
  const int64_t column_tile_count = divide_up(space.dims[0], columns), row_tile_count = divide_up(space.dims[1], rows);
  // Threads partition a transposition along its long axis, as the steps before and after it do.
  const bool is_column_major = space.is_transposing && space.dims[1] < space.dims[0];
  parallel_for(size / (space.dims[0] * space.dims[1]) * column_tile_count * row_tile_count, work,
               [&](int64_t begin, int64_t end) {
                 for (int64_t tile_index = begin; tile_index < end; ++tile_index) {
                   int64_t position[Dims::kMaxRank + 2] = {
                       (is_column_major ? tile_index / row_tile_count : tile_index) % column_tile_count * columns,
                       (is_column_major ? tile_index : tile_index / column_tile_count) % row_tile_count * rows};
                   int64_t outer_index = tile_index / (column_tile_count * row_tile_count);
                   for (int axis = 2; axis < space.rank; outer_index /= space.dims[axis++])
                     position[axis] = outer_index % space.dims[axis];
                   Tile tile;
                   tile.columns = std::min(columns, space.dims[0] - position[0]);
                   tile.rows = std::min(rows, space.dims[1] - position[1]);
                   for (int index = 0; index < space.count; ++index) {
                     int64_t offset = 0;
                     for (int axis = 0; axis < space.rank; ++axis)
                       offset += position[axis] * space.strides[axis][index];
                     tile.views[index] = {tensors[index]->bytes + offset * get_element_size(tensors[index]->dtype),
                                          space.strides[1][index], space.strides[0][index]};
                   }
                   visit(tile);
                 }
               });
}

Tensor map_tensors(DType dtype, const std::vector<const Tensor*>& inputs, float cost, Callback<const Tile&> visit,
                   Tile::Size tiles) {
  Dims shape;
  for (const Tensor* input : inputs)
    if (input->dims != shape) shape = shape.empty() ? input->dims : broadcast_shapes(shape, input->dims);
  Tensor result = allocate_result(dtype, shape, inputs);
  std::vector<const Tensor*> tensors(inputs.size() + 1, &result);
  std::copy(inputs.begin(), inputs.end(), tensors.begin() + 1);
  for_each_tile(tensors, cost, visit, tiles);
  if (result.dims != shape) result = result.broadcast_to(shape);
  return result;
}

}  // namespace opweld
