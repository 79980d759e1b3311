#include "ops/conv/pool.h"
#include "ops/conv/window.h"
#include "runtime/copy.h"
#include "runtime/range.h"
#include "ukernels/pool.h"
#include "ukernels/rows.h"

namespace opweld {

Tensor compute_channel_means(const Tensor& input, const Tensor& centers) {
  check(input.rank() >= 2, "expected a tensor with a batch and channels, and got the shape ", input.dims);
  const int64_t batch = input.dims[0], channels = input.dims[1], pixels = input.dims.slice(2, input.rank()).product();
  const Tensor result = Tensor::empty(DType::f32, {batch, channels});
  float* const means = result.data<float>();
  const auto get_center = [&](int64_t index) { return centers ? centers.data<float>() + index : nullptr; };
  if (input.is_dense() || input.size() == 0) {
    parallel_for(result.size(), input.size(), [&](int64_t begin, int64_t end) {
      const auto sum = OPWELD_SIMD(sum_row);
      const auto squares = OPWELD_SIMD(sum_squares);
      for (int64_t row = begin; row < end; ++row) {
        const float* plane = input.data<float>() + row * pixels;
        means[row] = (centers ? squares(plane, pixels, *get_center(row)) : sum(plane, pixels)) / pixels;
      }
    });
    return result;
  }
  const Tensor x = to_channels_last(input);
  const std::vector<float> pixel_major_means =
      compute_pixel_means(x.data<float>(), channels, batch, pixels, channels, get_center(0));
  std::copy(pixel_major_means.begin(), pixel_major_means.end(), means);
  return result;
}

std::vector<float> compute_pixel_means(const float* x, int64_t pixel_stride, int64_t batch, int64_t pixels,
                                       int64_t channels, const float* centers) {
  constexpr int64_t kMinChunkPixels = 32, kMaxChunkPixels = 2048, kMinChunkFloats = 8192, kMaxSmallChunks = 64;
  const int64_t work = batch * pixels * channels / 2;
  // The chunks determine the rounding, so they depend on neither the thread count nor the batch size.
  const int64_t chunks =
      std::max(divide_up(pixels, kMaxChunkPixels),
               std::min({pixels / kMinChunkPixels, pixels * channels / kMinChunkFloats, kMaxSmallChunks}));
  const int64_t sums_stride = round_up(channels, 16) + 16;  // no cache line holds the sums of two threads
  std::vector<float> sums(batch * chunks * sums_stride), means(batch * channels);
  constexpr int64_t kBlockChannels = 128;
  const int64_t blocks = divide_up(channels, kBlockChannels);
  const int64_t column_tiles = choose_tile_count(choose_thread_count(work), batch * chunks, {blocks, 0.25});
  parallel_for(batch * chunks * column_tiles, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t chunk = task / column_tiles, image = chunk / chunks;
      const Range rows = Range{0, pixels}.part(chunk % chunks, chunks);
      const Range tile = Range{0, blocks}.part(task % column_tiles, column_tiles);
      const int64_t first = tile.first * kBlockChannels, last = std::min(tile.last * kBlockChannels, channels);
      OPWELD_SIMD(sum_columns)(&sums[chunk * sums_stride + first],
                               x + (image * pixels + rows.first) * pixel_stride + first, pixel_stride, rows.size(),
                               last - first, centers ? centers + image * channels + first : nullptr);
    }
  });
  for (int64_t image = 0; image < batch; ++image)
    OPWELD_SIMD(sum_columns)(&means[image * channels], &sums[image * chunks * sums_stride], sums_stride, chunks,
                             channels, nullptr);
  for (float& mean : means) mean /= pixels;
  return means;
}

KernelPtr make_global_average_pool(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::dense, [](Call& call) {
    const Tensor means = compute_channel_means(call.input(0));
    call.output() = reshape_tensor(means, means.dims + Dims::filled(call.input(0).rank() - 2, 1));
  });
}

static const KernelFactory factory("global_average_pool", make_global_average_pool);

}  // namespace opweld
