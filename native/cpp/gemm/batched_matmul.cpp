#include "gemm/batched_matmul.h"

#include "gemm/packed_matrix.h"
#include "runtime/copy.h"
#include "runtime/scratch.h"

namespace opweld {
namespace {

// One matmul of the batch. Its b is not packed in advance.
struct BatchItem {
  MatmulArgs args;
  float* b;
  int64_t b_row_stride, b_column_stride;
};

BatchItem get_batch_item(int64_t index, const Tensor& result, const Tensor& a, const Tensor& b) {
  const int row_axis = result.rank() - 2;
  float *a_data = a.data<float>(), *b_data = b.data<float>(), *c = result.data<float>();
  for (int axis = row_axis - 1; index > 0; index /= result.dims[axis--]) {
    const int64_t coordinate = index % result.dims[axis];
    a_data += a.dims[axis] > 1 ? coordinate * a.strides[axis] : 0;
    b_data += b.dims[axis] > 1 ? coordinate * b.strides[axis] : 0;
    c += coordinate * result.strides[axis];
  }
  return {{result.dims[row_axis], a_data, a.strides[row_axis], c, result.strides[row_axis]},
          b_data,
          b.strides[row_axis],
          b.strides.back()};
}

// Reads one block of item.b in place, or packs it immediately before its use.
void multiply_unpacked_block(const BatchItem& item, simd::GemmArgs gemm) {
  const int64_t width = gemm.b_stride, row_stride = item.b_row_stride, column_stride = item.b_column_stride;
  float* const b = item.b + gemm.first_k * row_stride + gemm.first_column * column_stride;
  const bool in_place =
      column_stride == 1 && gemm.columns == width && (row_stride == width || gemm.rows <= 2 * simd::kMaxMr);
  const Scratch packed(in_place ? 0 : gemm.kc * width);
  gemm.prefetch_address = gemm.b = in_place ? b : packed.data();
  gemm.b_stride = in_place ? row_stride : width;
  if (gemm.columns < width) std::fill_n(packed.data(), gemm.kc * width, 0.0f);  // stale subnormals are slow
  if (!in_place)
    copy_tile(DType::f32, {reinterpret_cast<char*>(packed.data()), width, 1},
              {reinterpret_cast<char*>(b), row_stride, column_stride}, gemm.kc, gemm.columns);
  OPWELD_SIMD(multiply_panel)(gemm);
}

// For matmuls of one panel and one block, which take less time than the driver's setup.
void multiply_small(const Tensor& result, const Tensor& a, const Tensor& b, Range matmuls) {
  const int64_t k = a.dim(-1), columns = result.dim(-1), width = round_up(columns, get_hardware_config().lanes);
  const Scratch packed(k * width);
  std::fill_n(packed.data(), k * width, 0.0f);
  simd::GemmArgs gemm{result.dim(-2), k, int(columns), nullptr, 0, packed.data(), width};
  for (int64_t index = matmuls.first; index < matmuls.last; ++index) {
    const BatchItem item = get_batch_item(index, result, a, b);
    copy_tile(DType::f32, {reinterpret_cast<char*>(packed.data()), width, 1},
              {reinterpret_cast<char*>(item.b), item.b_row_stride, item.b_column_stride}, k, columns);
    gemm.a = item.args.a;
    gemm.a_stride = item.args.a_stride;
    gemm.c = item.args.c;
    gemm.c_stride = item.args.c_stride;
    OPWELD_SIMD(multiply_panel)(gemm);
  }
}

}  // namespace

void multiply_batched(const Tensor& result, Tensor a, Tensor b) {
  const int last = result.rank() - 1;
  const int64_t rows = result.dims[last - 1], columns = result.dims[last], k = a.dims[last];
  if (columns > 1 && result.strides[last] != 1) {
    const Tensor dense_result = Tensor::empty(DType::f32, result.dims);
    multiply_batched(dense_result, a, b);
    return copy_into(result, dense_result);
  }
  a = to_dense_rows(a);
  const int64_t count = result.size() / (rows * columns);
  const bool packs_b = count == 1 && rows > get_tuning_config().max_unpacked_b_rows;
  Format format = make_f32_format();
  if (!packs_b) format.get_block_bytes = [](int64_t, int64_t) { return 0; };
  PackedMatrix matrix(std::move(format), {k, columns}, {}, Lifetime::request);
  if (packs_b) matrix.pack({reshape_tensor(b, {k, columns})});
  // Without panel_range, the matmul runs in parallel.
  const auto multiply_item = [&](int64_t index, std::optional<Range> panel_range) {
    BatchItem item = get_batch_item(index, result, a, b);
    const GemmUkernel ukernel = [&](const simd::GemmArgs& gemm) { multiply_unpacked_block(item, gemm); };
    if (!packs_b) item.args.ukernel = &ukernel;
    panel_range ? matrix.multiply_panels(item.args, *panel_range) : matrix.multiply(item.args);
  };
  const int64_t panels = matrix.panels().size();
  const int64_t work = count * (rows + 4) * round_up(columns, get_hardware_config().lanes) * k / 32,
                threads = choose_thread_count(work);
  if (count == 1 || count * panels < threads) {
    for (int64_t index = 0; index < count; ++index) multiply_item(index, std::nullopt);
    return;
  }
  // Small matmuls are grouped into chunks.
  constexpr int64_t kChunksPerThread = 32;
  const int64_t chunks = choose_tile_count(threads, 1, {count * panels, 0, kChunksPerThread * threads});
  parallel_tasks(chunks, work, [&](int64_t chunk, int) {
    const Range tasks = Range{0, count * panels}.part(chunk, chunks);
    if (panels == 1 && k <= get_tuning_config().max_small_matmul_k) return multiply_small(result, a, b, tasks);
    for (int64_t index = tasks.first / panels, first_task = index * panels; first_task < tasks.last;
         ++index, first_task += panels)
      multiply_item(index,
                    Range{std::max<int64_t>(tasks.first - first_task, 0), std::min(tasks.last - first_task, panels)});
  });
}

}  // namespace opweld
