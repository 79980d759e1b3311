// Functions of float64, and MatMul of float64, int64 and int32.
#include "ukernels/wide.h"

#include "runtime/copy.h"
#include "runtime/kernel.h"
#include "runtime/range.h"
#include "runtime/scratch.h"

namespace opweld {
namespace {

// A packed group of columns stays in L2 while the row tiles are multiplied with it.
constexpr int64_t kMaxKc = 256, kGroupBytes = 512;
constexpr int64_t kTileRows = 12;        // a multiple of every register tile height
constexpr int64_t kMaxUnpackedRows = 8;  // up to this, packing does not amortize

// op: ONNX's name.
KernelPtr make_double_map(const Attributes& attributes) {
#define OPWELD_ENTRY(name, value) {#name, simd::DoubleMap::name},
  static const std::map<std::string, simd::DoubleMap> maps = {OPWELD_DOUBLE_MAPS(OPWELD_ENTRY)};
  return make_function_kernel(Layout::dense, Layout::dense, [map = maps.at(attributes["op"].text())](Call& call) {
    const Tensor& x = call.input(0);
    const Tensor& result = call.output() = x.is_reusable() ? x : Tensor::empty(DType::f64, x.dims);
    parallel_for(x.size(), x.size() * 4, [&](int64_t begin, int64_t end) {
      OPWELD_SIMD(map_doubles)(map, result.data<double>() + begin, x.data<double>() + begin, end - begin);
    });
  });
}

// The address of matrix `index` in a batch.
char* get_matrix_data(const Tensor& tensor, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor.rank() - 3; index > 0; index /= tensor.dims[axis--])
    offset += index % tensor.dims[axis] * tensor.strides[axis];
  return tensor.bytes + offset * get_element_size(tensor.dtype);
}

// The three tensors have the same batch dimensions, and none is empty.
void multiply_batches(const Tensor& result, const Tensor& a, const Tensor& b) {
  const int last = result.rank() - 1, bytes = get_element_size(result.dtype);
  const int64_t rows = result.dims[last - 1], columns = result.dims[last], depth = a.dims[last];
  const int64_t panel_width = simd::get_panel_bytes(active_isa()) / bytes, group_width = kGroupBytes / bytes;
  const int64_t group_count = divide_up(columns, group_width), batch_count = result.size() / rows / columns;
  const int64_t work = batch_count * (rows + 4) * columns * depth / 16, row_tile_count = divide_up(rows, kTileRows);
  // Each partition of the rows packs its column group again, which costs about one row tile.
  const int64_t partition_count =
      choose_tile_count(choose_thread_count(work), batch_count * group_count, {row_tile_count, 1});
  const auto type = result.dtype == DType::f64 ? simd::WideType::f64
                    : bytes == 8               ? simd::WideType::i64
                                               : simd::WideType::i32;
  parallel_for(batch_count * partition_count * group_count, work, [&](int64_t begin, int64_t end) {
    const Scratch scratch(kMaxKc * kGroupBytes / sizeof(float));
    char* const packed = reinterpret_cast<char*>(scratch.data());
    for (int64_t task = begin; task < end; ++task) {
      const int64_t index = task / group_count / partition_count, first = task % group_count * group_width;
      const int64_t group_columns = std::min(group_width, columns - first);
      const Range row_tiles = Range{0, row_tile_count}.part(task / group_count % partition_count, partition_count);
      const bool is_packed = rows > kMaxUnpackedRows || group_columns % panel_width || b.strides[last] != 1;
      char *const a_data = get_matrix_data(a, index), *const c_data = get_matrix_data(result, index) + first * bytes;
      simd::WidePanel panel{type};
      panel.a_row_stride = a.strides[last - 1];
      panel.a_column_stride = a.strides[last];
      panel.b_stride = is_packed ? panel_width : b.strides[last - 1];
      panel.c_stride = columns;
      for (int64_t k = 0; k < depth; k += kMaxKc) {
        char* const source = get_matrix_data(b, index) + (k * b.strides[last - 1] + first * b.strides[last]) * bytes;
        panel.depth = std::min(kMaxKc, depth - k);
        panel.accumulates = k > 0;
        for (int64_t row = row_tiles.first * kTileRows; row < std::min(rows, row_tiles.last * kTileRows);
             row += kTileRows)
          for (int64_t column = 0; column < group_columns; column += panel_width) {
            char* const unpacked_panel = source + column * b.strides[last] * bytes;
            char* const packed_panel = packed + column * panel.depth * bytes;
            panel.rows = std::min(kTileRows, rows - row);
            panel.columns = std::min(panel_width, group_columns - column);
            if (is_packed && row == row_tiles.first * kTileRows) {
              if (panel.columns < panel_width)
                std::fill_n(packed_panel, panel.depth * panel_width * bytes,
                            0);  // uninitialized subnormals would be slow
              copy_tile(b.dtype, {packed_panel, panel_width, 1}, {unpacked_panel, b.strides[last - 1], b.strides[last]},
                        panel.depth, panel.columns);
            }
            panel.a = a_data + (row * panel.a_row_stride + k * panel.a_column_stride) * bytes;
            panel.b = is_packed ? packed_panel : unpacked_panel;
            panel.c = c_data + (row * columns + column) * bytes;
            OPWELD_SIMD(multiply_wide_panel)(panel);
          }
      }
    }
  });
}

KernelPtr make_wide_matmul(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::strided, [](Call& call) {
    Tensor a = call.input(0), b = call.input(1);
    check(a.dtype == b.dtype, "the element types ", a.dtype, " and ", b.dtype, " differ");
    dispatch_type<double, int64_t, int32_t>(a.dtype, [](auto) {});
    check(a.rank() > 0 && b.rank() > 0 && a.dim(-1) == b.dim(b.rank() > 1 ? -2 : 0), "cannot multiply the shapes ",
          a.dims, " and ", b.dims);
    const int64_t depth = a.dim(-1);
    const Dims rows = a.rank() > 1 ? Dims{a.dim(-2)} : Dims(), columns = b.rank() > 1 ? Dims{b.dim(-1)} : Dims();
    if (columns.empty()) b = reshape_tensor(b, {depth, 1});
    const Dims a_batch = a.dims.slice(0, std::max(a.rank() - 2, 0));
    Dims batch = broadcast_shapes(a_batch, b.dims.slice(0, b.rank() - 2));
    const Dims shape = batch + rows + columns;
    if (depth == 0 || shape.product() == 0) {
      call.output() = Tensor::zeros(a.dtype, shape);
      return;
    }
    if (b.rank() == 2) {  // folds the batch into the rows
      a = reshape_tensor(a, {a.size() / depth, depth});
      batch = {};
    }
    if (a.rank() == 1) a = reshape_tensor(a, {1, depth});
    const Tensor result = Tensor::empty(a.dtype, batch + Dims{a.dim(-2), b.dim(-1)});
    multiply_batches(result, a.broadcast_to(batch + Dims{a.dim(-2), depth}),
                     b.broadcast_to(batch + Dims{depth, b.dim(-1)}));
    call.output() = reshape_tensor(result, shape);
  });
}

const KernelFactory factories[] = {{"double_map", make_double_map}, {"wide_matmul", make_wide_matmul}};

}  // namespace
}  // namespace opweld
