// ONNX's MatMulInteger, for a second operand that changes on each run.
//
// (a - a_zero) * (b - b_zero) = centered * b - sum(centered) * b_zero, where centered = a - a_zero fits in int16.
#include <numeric>

#include "ops/conv/indirection.h"
#include "ops/quant/integer_layer.h"
#include "ops/quant/quantized_layers.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "runtime/scratch.h"
#include "ukernels/integer_gemv.h"

namespace opweld {
namespace {

constexpr int64_t kColumnAlignment = 64;  // a cache line of b, and a multiple of every nr
// With VNNI, packing b as int8 is profitable from these sizes on.
constexpr int64_t kMinVnniRows = 64, kMinVnniWeights = 1 << 14;

// The tensors are broadcast to the batch axes of the result. The zero points are optional.
struct Operands {
  Tensor a, b, a_zero, b_zero, result;  // [..., rows, k], [..., k, columns], [..., rows, 1], [..., 1, columns]

  Dims get_batch() const { return result.dims.slice(0, result.rank() - 2); }
};

// Returns the offset of each index of the first `axes` axes.
std::vector<int64_t> compute_offsets(const Tensor& tensor, int axes) {
  return IndirectionBuffer({tensor.dims.slice(0, axes), tensor.strides.slice(0, axes)}).k_offsets;
}

class Int16Matmul {
 public:
  explicit Int16Matmul(const Operands& operands)
      : b_(operands.b),
        result_(operands.result),
        rows_(result_.dim(-2)),
        k_(b_.dim(-2)),
        columns_(result_.dim(-1)),
        a_stride_(round_up(k_, 4)),
        b_offsets_(compute_offsets(b_, b_.rank() - 2)),
        centered_(Tensor::empty(DType::i16, {result_.size() / columns_, a_stride_})),
        row_sums_(centered_.dims[0]),
        b_zeros_(Tensor::zeros(DType::i32, {int64_t(b_offsets_.size()) * columns_ + kColumnAlignment})) {
    center_rows(operands.a, get_unsigned_zero_points(operands.a_zero, operands.a.dtype));
    if (!operands.b_zero) return;
    const Tensor zeros = cast(operands.b_zero, DType::i32);
    copy_into(reshape_tensor(b_zeros_.sliced(0, 0, zeros.size()), zeros.dims), zeros);
  }

  void run() const {
    const bool packs = rows_ > simd::kMaxUnpackedRows;
    // A tile's packed columns stay in L2, and the sums of unpacked ones in L1.
    const int64_t max_columns = packs ? get_hardware_config().l2_cache_bytes / 8 / k_ : 4096 / rows_;
    const int64_t units = divide_up(columns_, kColumnAlignment), batch_count = b_offsets_.size();
    const int64_t work = batch_count * (rows_ + simd::kMaxUnpackedRows) * k_ * columns_ / 16;
    const Partition partition =
        choose_partition(choose_thread_count(work), batch_count, {packs ? rows_ : 1, simd::kMaxUnpackedRows},
                         {units, 0, divide_up(units, std::max<int64_t>(max_columns / kColumnAlignment, 1))});
    const int64_t tile_count = partition.row_tile_count * partition.column_tile_count;
    parallel_tasks(batch_count * tile_count, work, [&](int64_t task, int) {
      const int64_t item = task / tile_count, tile = task % tile_count;
      const Range rows =
          Range{item * rows_, (item + 1) * rows_}.part(tile / partition.column_tile_count, partition.row_tile_count);
      const Range part = Range{0, units}.part(tile % partition.column_tile_count, partition.column_tile_count);
      const int64_t column = part.first * kColumnAlignment;
      const simd::ByteMatrix b{reinterpret_cast<const uint8_t*>(b_.bytes) + b_offsets_[item] + column,
                               b_.strides[b_.rank() - 2], k_, std::min(part.last * kColumnAlignment, columns_) - column,
                               b_.dtype == DType::i8};
      const int32_t* const b_zeros = b_zeros_.data<int32_t>() + item * columns_ + column;
      int32_t* const c = result_.data<int32_t>() + rows.first * columns_ + column;
      packs ? multiply_packed(c, rows, b, b_zeros) : multiply_unpacked(c, rows, b, b_zeros);
    });
  }

 private:
  void center_rows(const Tensor& a, const std::vector<int32_t>& zeros) {
    const std::vector<int64_t> offsets = compute_offsets(a, a.rank() - 1);
    const uint8_t sign_bit = a.dtype == DType::i8 ? 128 : 0;
    parallel_for(offsets.size(), a.size(), [&, k = k_](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const uint8_t* const source = reinterpret_cast<const uint8_t*>(a.bytes) + offsets[row];
        int16_t* const target = centered_.data<int16_t>() + row * a_stride_;
        std::transform(source, source + k, target,
                       [sign_bit, zero = int16_t(zeros[zeros.size() > 1 ? row : 0])](uint8_t byte) {
                         return (byte ^ sign_bit) - zero;
                       });
        std::fill(target + k, target + a_stride_, 0);
        row_sums_[row] = std::accumulate(target, target + k, 0);
      }
    });
  }

  void multiply_unpacked(int32_t* c, Range rows, const simd::ByteMatrix& b, const int32_t* b_zeros) const {
    const int64_t stride = round_up(b.columns, kColumnAlignment);
    const Scratch scratch(rows.size() * stride);
    int32_t* const sums = reinterpret_cast<int32_t*>(scratch.data());
    for (int64_t row = 0; row < rows.size(); ++row)
      std::transform(b_zeros, b_zeros + stride, sums + row * stride,
                     [factor = -row_sums_[rows.first + row]](int32_t zero) { return factor * zero; });
    OPWELD_SIMD(multiply_unpacked_bytes)(sums, stride, centered_.data<int16_t>() + rows.first * a_stride_, a_stride_,
                                         rows.size(), b);
    for (int64_t row = 0; row < rows.size(); ++row) std::copy_n(sums + row * stride, b.columns, c + row * columns_);
  }

  void multiply_packed(int32_t* c, Range rows, const simd::ByteMatrix& b, const int32_t* b_zeros) const {
    const int64_t k_groups = divide_up(k_, 2), nr = simd::get_nr(active_isa()), start = 0;
    const Scratch panels(k_groups * round_up(b.columns, nr));
    OPWELD_SIMD(pack_bytes_as_s16)(reinterpret_cast<int32_t*>(panels.data()), b);
    simd::DotParams params{1, k_groups};
    params.corrections[0] = {row_sums_.data() + rows.first, b_zeros};
    simd::GemmArgs gemm{rows.size(), k_, 0, centered_.data<int16_t>() + rows.first * a_stride_, 2 * a_stride_};
    gemm.k_offsets = &start;
    gemm.c_stride = columns_;
    for (int64_t column = 0; column < b.columns; column += nr) {
      gemm.first_column = column;
      gemm.columns = std::min(nr, b.columns - column);
      gemm.b = panels.data() + column * k_groups;
      gemm.c = reinterpret_cast<float*>(c + column);
      OPWELD_SIMD(multiply_dots)({gemm, &params}, simd::Dot::s16);
    }
  }

  Tensor b_, result_;
  int64_t rows_, k_, columns_, a_stride_;
  std::vector<int64_t> b_offsets_;
  Tensor centered_;
  std::vector<int32_t> row_sums_;
  Tensor b_zeros_;
};

// Packs each matrix of b like constant weights.
void multiply_as_layers(const Operands& operands) {
  const Dims batch = operands.get_batch();
  const auto get_batch_item = [&](Tensor tensor, int64_t index) {
    if (!tensor) return tensor;
    for (int axis = batch.size() - 1; axis >= 0; index /= batch[axis--])
      tensor = tensor.sliced(axis, index % batch[axis], 1);
    return reshape_tensor(tensor, {tensor.dim(-2), tensor.dim(-1)});
  };
  parallel_for(batch.product(), operands.result.size() * operands.a.dim(-1) / 16, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      Attributes attributes;
      if (operands.b_zero) attributes.items["zeros"] = {get_batch_item(operands.b_zero, index)};
      const Tensor b = get_batch_item(operands.b, index);
      const IntegerLayer layer(b.broadcast_to(Dims{1, 1} + b.dims), attributes, false, Lifetime::request);
      const Call call{{get_batch_item(operands.a, index), Tensor(), get_batch_item(operands.a_zero, index)}, {}};
      run_integer_fc(layer, call, get_batch_item(operands.result, index));
    }
  });
}

void run_integer_matmul(Call& call) {
  const Tensor &a = call.input(0), &b = call.input(1);
  check(a.rank() > 1 && b.rank() > 1 && a.dim(-1) == b.dim(-2), "cannot multiply the shapes ", a.dims, " and ", b.dims);
  check_quantized_types(a.dtype, call.optional(2));
  check_quantized_types(b.dtype, call.optional(3));
  const int64_t rows = a.dim(-2), k = a.dim(-1), columns = b.dim(-1);
  const Dims batch = broadcast_shapes(a.dims.slice(0, a.rank() - 2), b.dims.slice(0, b.rank() - 2));
  call.output() = (k ? Tensor::empty : Tensor::zeros)(DType::i32, batch + Dims{rows, columns}, Lifetime::request);
  if (k == 0 || call.output().size() == 0) return;

  Tensor a_zero = call.optional(2);
  if (a_zero.rank() == 1) a_zero = reshape_tensor(a_zero, {a_zero.size(), 1});
  // If the batch shares b, all of its rows form one matrix.
  const bool joins_rows = b.size() == k * columns && call.optional(3).rank() <= 2;
  const auto expand = [&](const Tensor& tensor, const Dims& shape, bool has_rows) {
    if (!tensor) return tensor;
    if (joins_rows && !has_rows)
      return reshape_tensor(tensor.broadcast_to(Dims::filled(batch.size(), 1) + shape), shape);
    const Tensor expanded = tensor.broadcast_to(batch + shape);
    return joins_rows ? reshape_tensor(expanded, {batch.product() * rows, shape[1]}) : expanded;
  };
  const Operands operands{expand(to_dense_rows(a), {rows, k}, true), expand(to_dense_rows(b), {k, columns}, false),
                          expand(a_zero, {rows, 1}, true), expand(call.optional(3), {1, columns}, false),
                          expand(call.output(), {rows, columns}, true)};
  if (can_run(simd::Dot::u8s8_vnni) && operands.a.dim(-2) >= kMinVnniRows && k * columns >= kMinVnniWeights)
    return multiply_as_layers(operands);
  Int16Matmul(operands).run();
}

const KernelFactory factory("integer_matmul", [](const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::strided, run_integer_matmul);
});

}  // namespace
}  // namespace opweld
