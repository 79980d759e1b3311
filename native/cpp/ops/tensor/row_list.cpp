#include "ops/tensor/row_list.h"

#include <cstring>

#include "ops/tensor/gather.h"
#include "runtime/copy.h"
#include "ukernels/attention.h"

namespace opweld {
namespace {

constexpr int64_t kMissing = -1;

struct RowMask {
  const uint8_t* live = nullptr;  // null for all
  int64_t count;

  RowMask(const Tensor& tensor, const Dims& grid) : count(grid.product()) {
    if (!tensor) return;
    check(tensor.dims == grid, "the row mask must have shape ", grid, "; got ", tensor.dims);
    live = reinterpret_cast<const uint8_t*>(tensor.data<bool>());
    count -= std::count(live, live + count, 0);
  }
  bool contains(int64_t row) const { return !live || live[row]; }
};

// `source` is [batch, tokens, ...] or packed, and the result is [rows, ...].
Tensor move_rows(const Tensor& source, const Dims& grid, const RowMask& source_rows, const RowMask& target_rows) {
  const Dims row_shape = source.dims.slice(2, source.rank());
  const int64_t width = row_shape.product(), grid_size = grid.product();
  Tensor matrix = reshape_tensor(source, {source.dims[0], source.dims[1], width});
  if (source_rows.live)
    check(source.dims[0] == 1 && source.dims[1] == source_rows.count, "a packed input must have shape [1, ",
          source_rows.count, ", ...]; got ", source.dims);
  const bool is_same_mask =
      source_rows.count == target_rows.count &&
      (source_rows.count == grid_size || !std::memcmp(source_rows.live, target_rows.live, grid_size));
  if (!is_same_mask) matrix = to_dense_rows(matrix);
  if (!source_rows.live) matrix = matrix.broadcast_to(grid + Dims{width});
  if (is_same_mask) return reshape_tensor(matrix, Dims{target_rows.count} + row_shape);

  std::vector<int64_t> offsets;
  offsets.reserve(target_rows.count);
  for (int64_t sequence = 0, position = 0, packed = 0; sequence < grid[0]; ++sequence)
    for (int64_t token = 0; token < grid[1]; ++token, ++position) {
      const int64_t row = source_rows.live ? packed : token, batch_index = source_rows.live ? 0 : sequence;
      if (target_rows.contains(position))
        offsets.push_back(source_rows.contains(position) ? batch_index * matrix.dims[1] + row : kMissing);
      packed += source_rows.contains(position);
    }
  const Tensor result = Tensor::empty(source.dtype, Dims{target_rows.count} + row_shape);
  const int64_t element_size = get_element_size(source.dtype), bytes = width * element_size, length = matrix.dims[1];
  parallel_for(target_rows.count, result.size(), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      char* output = result.bytes + row * bytes;
      if (const int64_t source_row = offsets[row]; source_row == kMissing)
        std::memset(output, 0, bytes);
      else
        std::memcpy(output,
                    matrix.bytes + (source_row / length * matrix.strides[0] + source_row % length * matrix.strides[1]) *
                                       element_size,
                    bytes);
    }
  });
  return result;
}

}  // namespace

RowList::RowList(const Tensor& live) : batch(live.dim(0)), tokens(live.dim(1)), starts{0} {
  const RowMask rows(live, {batch, tokens});
  positions.reserve(rows.count);
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    for (int64_t token = 0; token < tokens; ++token)
      if (rows.contains(sequence * tokens + token)) positions.push_back(token);
    starts.push_back(positions.size());
  }
}

KernelPtr make_move_rows(const Attributes& attributes) {
  return make_function_kernel(Layout::strided, Layout::dense, [axis = attributes["axis"].integer()](Call& call) {
    const Dims grid = call.input(call.has(1) ? 1 : 2).dims;
    Dims swap = make_identity_order(call.input(0).rank());
    check(grid.size() == 2 && axis > 0 && axis < swap.size(),
          "expected a row mask of rank 2 and an axis in [1, rank); got mask ", grid, ", axis ", axis, " and input ",
          call.input(0).dims);
    std::swap(swap[1], swap[axis]);
    const RowMask source_rows(call.optional(1), grid), target_rows(call.optional(2), grid);
    const Tensor rows = move_rows(call.input(0).transposed(swap), grid, source_rows, target_rows);
    const Dims leading = call.has(2) ? Dims{1, target_rows.count} : grid;
    call.output() = reshape_tensor(rows, leading + rows.dims.slice(1, rows.rank())).transposed(swap);
  });
}

KernelPtr make_mark_rows(const Attributes&) {
  return make_function_kernel(Layout::dense, Layout::dense, [](Call& call) {
    const Tensor mask = call.output() = Tensor::zeros(DType::boolean, call.input(1).to_dims());
    const int64_t count = mask.size();
    for (int64_t row : call.input(0).to_integers()) mask.data<bool>()[normalize_index(row, count)] = true;
  });
}

KernelPtr make_unite_rows(const Attributes& attributes) {
  return make_function_kernel(
      Layout::dense, Layout::dense, [set_count = size_t(attributes["sets"].integer())](Call& call) {
        const Dims grid = call.input(0).dims;
        check(grid.size() == 2, "a row mask must have rank 2; got shape ", grid);
        bool* const union_mask = (call.output() = Tensor::zeros(DType::boolean, grid)).data<bool>();
        for (size_t index = 0; index < call.inputs.size(); ++index) {
          const Tensor set = call.input(index).broadcast_to(grid);
          for (int64_t sequence = 0; sequence < grid[0]; ++sequence) {
            const bool* const input_mask = set.data<bool>() + sequence * set.strides[0];
            bool *const rows = union_mask + sequence * grid[1], intersects = false;
            for (int64_t token = 0; token < grid[1]; ++token)
              if (input_mask[token * set.strides[1]]) {
                intersects |= rows[token];
                rows[token] |= index < set_count;
              }
            if (intersects && index >= set_count) std::fill_n(rows, grid[1], true);
          }
        }
      });
}

KernelPtr make_exceeds(const Attributes& attributes) {
  return make_function_kernel(Layout::dense, Layout::dense, [bound = attributes["bound"].real()](Call& call) {
    std::atomic<bool> exceeds_bound = false;
    for (const Tensor& x : call.inputs)
      parallel_for(x.size(), x.size() / 4, [&](int64_t begin, int64_t end) {
        if (!(OPWELD_SIMD(find_max_magnitude)(x.data<float>() + begin, 0, 1, end - begin) <= bound))
          exceeds_bound = true;
      });
    *(call.output() = Tensor::empty(DType::boolean, {})).data<bool>() = exceeds_bound;
  });
}

static const KernelFactory factories[] = {{"move_rows", make_move_rows},
                                          {"mark_rows", make_mark_rows},
                                          {"unite_rows", make_unite_rows},
                                          {"exceeds", make_exceeds}};

}  // namespace opweld
