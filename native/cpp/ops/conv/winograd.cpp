// 3x3 convolutions of stride 1 by Winograd's minimal filtering: 4 or 2.25 multiplications per output in place of 9.
#include "ukernels/winograd.h"

#include <mutex>

#include "ops/conv/indirection.h"
#include "ops/conv/winograd_guard.h"
#include "runtime/request.h"
#include "runtime/scratch.h"
#include "ukernels/resident_gemm.h"

namespace opweld {
namespace {

constexpr int kMaxBlockTiles = 48, kMaxInputTileSize = 6;
// Reading the weights takes as long as multiplying this many tiles, if they fit in L2 and if they do not.
constexpr double kCachedWeightReadTiles = 1, kUncachedWeightReadTiles = 8;
// Transforming a tile takes as long as multiplying it by this many filters.
constexpr double kTransformFilters = 8;
// More threads than this share one transform of the input, at the cost of a barrier and of reads from other cores.
constexpr int kMaxRepeatedTransformThreads = 2;

int count_points(int size) { return (size + 2) * (size + 2); }

// Returns the [points, 3] matrix that transforms a filter's three taps.
std::vector<float> make_filter_transform(int size) {
  if (size == 2) return {1, 0, 0, 0.5, 0.5, 0.5, 0.5, -0.5, 0.5, 0, 0, 1};
  const double near = simd::kNearPoint, far = simd::kFarPoint;
  std::vector<float> matrix{float(1 / (near * near * far * far)), 0, 0};
  for (const double point : {near, -near, far, -far}) {
    const double squared = point * point, scale = 1 / (2 * squared * (2 * squared - near * near - far * far));
    matrix.insert(matrix.end(), {float(scale), float(scale * point), float(scale * squared)});
  }
  matrix.insert(matrix.end(), {0, 0, 1});
  return matrix;
}

// weights, bias (optional), post_ops and the attributes of ONNX's Conv.
// tile: the tile size whose weights are transformed at load. large_from: the minimum tile count for 4x4 tiles.
class Winograd : public Kernel {
 public:
  explicit Winograd(const Attributes& attributes)
      : window_(attributes),
        post_ops_(attributes),
        // Points are numbered column by column.
        filters_(attributes["weights"].tensor().transposed({0, 1, 3, 2}), attributes.copy_tensor("bias"),
                 attributes.integer("group", 1)),
        channels_(attributes["weights"].tensor().dim(1) * attributes.integer("group", 1)),
        min_4x4_tiles_(attributes["large_from"].integer()) {
    check(attributes["weights"].tensor().dims.slice(2, 4) == Dims{3, 3},
          "Winograd requires a 3x3 kernel; got weights of shape ", attributes["weights"].tensor().dims);
    check(filters_.channels() == attributes["weights"].tensor().dims[1],
          "Winograd requires groups that fill a vector of ", get_hardware_config().lanes, " filters; got ",
          filters_.columns() / attributes.integer("group", 1), " filters per group");
    guard_.emplace(attributes["weights"].tensor(), attributes.integer("group", 1));
    get_transformed_weights(attributes["tile"].integer() == 2 ? 2 : 4);
  }

  Layout accepts(int) const override { return Layout::strided; }

  // Inputs: x, then the post-ops' operands. The result is channels-last.
  void run(Call& call) const override {
    const Dims shape = call.input(0).dims;
    const WindowGeometry geometry = window_.get_conv_geometry(shape, {3, 3});
    check(geometry.strides == Dims{1, 1} && geometry.dilations == Dims{1, 1},
          "Winograd requires strides and dilations of 1; got strides ", geometry.strides, " and dilations ",
          geometry.dilations);
    check(shape[1] == channels_, "the input has ", shape[1], " channels, not ", channels_);
    const ConvGeometry conv(shape[0], filters_.columns(), geometry);
    const Tensor x = has_uniform_pixel_stride(call.input(0)) ? call.input(0) : to_channels_last(call.input(0));
    const Tensor result = call.output() = post_ops_.can_overwrite_addend(conv.shape, call)
                                              ? call.inputs[1]
                                              : allocate_channels_last(DType::f32, conv.shape);
    if (result.size() == 0) return;
    const auto count_tiles = [&](int size) {
      return shape[0] * divide_up(conv.height.output, size) * divide_up(conv.width.output, size);
    };
    const int size = count_tiles(4) >= min_4x4_tiles_ ? 4 : 2;
    const ImageRows input = ImageRows::from_tensor(x);
    compute_tiles({conv,
                   input,
                   ImageRows::from_tensor(result),
                   {post_ops_, conv.shape, call},
                   size,
                   get_transformed_weights(size),
                   guard_->compute_scales(input, conv)},
                  count_tiles(size));
  }

 private:
  struct RunState {
    const ConvGeometry& conv;
    ImageRows input, result;
    ImageEpilogue epilogue;
    int size;
    const float* weights;
    std::vector<float> scales;  // the guard's, per image
  };

  struct TileOrigin {
    int64_t image, y, x;
  };

  // The transformed input of a range of tiles, as [points][tiles][channels].
  struct TransformedBlock {
    Range tiles;
    float* points;
    bool* is_safe;  // per tile: the guard's result
  };

  static TileOrigin get_tile_origin(const RunState& state, int64_t tile) {
    const int64_t columns = divide_up(state.conv.width.output, state.size);
    const int64_t rows = divide_up(state.conv.height.output, state.size);
    return {tile / columns / rows, tile / columns % rows * state.size, tile % columns * state.size};
  }

  // Returns the tile at `origin` in an image of this size.
  static simd::WinogradTile make_tile(const RunState& state, const ImageRows& rows, TileOrigin origin, int64_t height,
                                      int64_t width) {
    const auto clamp_to_tile = [](int64_t position) {
      return static_cast<int>(std::clamp<int64_t>(position, 0, kMaxInputTileSize));
    };
    return {state.size,
            rows.data + origin.image * rows.image_stride + origin.y * rows.row_stride + origin.x * rows.pixel_stride,
            rows.row_stride,
            rows.pixel_stride,
            0,
            clamp_to_tile(-origin.y),
            clamp_to_tile(height - origin.y),
            clamp_to_tile(-origin.x),
            clamp_to_tile(width - origin.x)};
  }

  static simd::WinogradTile make_input_tile(const RunState& state, TileOrigin origin) {
    const WindowAxis &height = state.conv.height, &width = state.conv.width;
    return make_tile(state, state.input, {origin.image, origin.y - height.pad_begin, origin.x - width.pad_begin},
                     height.input, width.input);
  }

  static simd::WinogradTile make_output_tile(const RunState& state, TileOrigin origin) {
    simd::WinogradTile tile = make_tile(state, state.result, origin, state.conv.height.output, state.conv.width.output);
    tile.bottom = std::min(tile.bottom, state.size);
    tile.right = std::min(tile.right, state.size);
    return tile;
  }

  static int64_t get_pixel_index(const RunState& state, TileOrigin origin, int row = 0) {
    return (origin.image * state.conv.height.output + origin.y + row) * state.conv.width.output + origin.x;
  }

  int64_t get_tile_stride() const { return round_up(channels_, 16); }
  // An odd number of cache lines between points spreads them over the cache's sets.
  int64_t get_point_stride(int64_t tile_count) const { return tile_count * get_tile_stride() | 16; }

  // Results do not depend on the partition.
  void compute_tiles(const RunState& state, int64_t tile_count) const {
    const TuningConfig& tuning = get_tuning_config();
    const int64_t points = count_points(state.size), panel_count = filters_.panels().size();
    const int64_t weights = filters_.weight_count() / 9 * points, work = (tile_count + 4) * weights / 16;
    // A single thread is faster with fewer blocks.
    const int thread_count = Request::get_current()->should_use_workers(work) ? choose_thread_count(work) : 1;
    // A block's points share L2 with the weights if those fit. Otherwise the block must amortize reading them.
    const int64_t panel_width = filters_.panels()[0].width, tile_floats = points * (channels_ + panel_width);
    const int64_t free_floats = get_hardware_config().l2_cache_bytes / sizeof(float) * 3 / 4 - weights;
    const int64_t max_block_tiles = free_floats > 0 ? std::clamp<int64_t>(free_floats / tile_floats / 6 * 6,
                                                                          tuning.min_winograd_tiles, kMaxBlockTiles)
                                                    : tuning.uncached_winograd_tiles;
    const Partition partition = choose_partition(
        thread_count, 1, {tile_count, free_floats > 0 ? kCachedWeightReadTiles : kUncachedWeightReadTiles},
        {tile_count < max_block_tiles * thread_count ? panel_count : 1, kTransformFilters / panel_width});
    const int64_t block_count = round_up(divide_up(tile_count, max_block_tiles), partition.row_tile_count);
    const int64_t panel_chunks = partition.column_tile_count;
    const int64_t block_floats = points * get_point_stride(divide_up(tile_count, block_count));
    const auto get_tiles = [&](int64_t block) { return Range{0, tile_count}.part(block, block_count); };

    if (panel_chunks == 1 || (thread_count <= kMaxRepeatedTransformThreads && filters_.channels() == channels_)) {
      return parallel_tasks(panel_chunks * block_count, work, [&](int64_t task, int) {
        const Scratch inputs(block_floats);
        bool is_safe[kMaxBlockTiles];
        const TransformedBlock block{get_tiles(task % block_count), inputs.data(), is_safe};
        for (int64_t index = 0; index < block.tiles.size(); ++index) transform_tile(state, block, index);
        multiply_block(state, block, Range{0, panel_count}.part(task / block_count, panel_chunks));
      });
    }
    const Scratch inputs(block_count * block_floats);
    const auto is_safe = std::make_unique<bool[]>(tile_count);
    const auto get_block = [&](int64_t block) {
      return TransformedBlock{get_tiles(block), inputs.data() + block * block_floats, &is_safe[get_tiles(block).first]};
    };
    parallel_for(tile_count, tile_count * points * channels_, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        const TransformedBlock block = get_block(((tile + 1) * block_count - 1) / tile_count);
        transform_tile(state, block, tile - block.tiles.first);
      }
    });
    parallel_tasks(block_count * panel_count, work, [&](int64_t task, int) {
      multiply_block(state, get_block(task / panel_count), {task % panel_count, task % panel_count + 1});
    });
  }

  void transform_tile(const RunState& state, const TransformedBlock& block, int64_t index) const {
    const TileOrigin origin = get_tile_origin(state, block.tiles.first + index);
    simd::WinogradTile tile = make_input_tile(state, origin);
    tile.channels = channels_;
    tile.points = block.points + index * get_tile_stride();
    tile.point_stride = get_point_stride(block.tiles.size());
    block.is_safe[index] = OPWELD_SIMD(transform_input)(tile, guard_->gains(), state.scales[origin.image]) <= 1;
  }

  void multiply_block(const RunState& state, const TransformedBlock& block, Range panels) const {
    const int64_t channels = filters_.channels(), points = count_points(state.size), stride = get_tile_stride();
    // The joined tile does not prefetch, so it requires weights that stay in cache.
    const bool is_resident = filters_.weight_count() / 9 * points * 4 <= get_hardware_config().l2_cache_bytes;
    const bool joins_panels = is_resident && filters_.can_join_panels(panels);
    const int64_t width =
        std::min<int64_t>(simd::get_nr(active_isa()) * (joins_panels ? 2 : 1), round_up(filters_.columns(), 16));
    const int64_t input_stride = get_point_stride(block.tiles.size()), output_stride = block.tiles.size() * width | 16;
    const Scratch outputs(points * output_stride);
    TileOrigin origins[kMaxBlockTiles];
    std::vector<TileOrigin> unsafe;
    Range safe_range{0, 0};  // the GEMM covers it, and the results of unsafe tiles within it are discarded
    for (int64_t index = 0; index < block.tiles.size(); ++index) {
      origins[index] = get_tile_origin(state, block.tiles.first + index);
      if (block.is_safe[index])
        safe_range = {safe_range.size() ? safe_range.first : index, index + 1};
      else
        unsafe.push_back(origins[index]);
    }
    for (int64_t panel_index = panels.first; panel_index < panels.last; ++panel_index) {
      PackedMatrix::Panel panel = filters_.panels()[panel_index];
      const float* weights = state.weights + panel.offset / sizeof(float) / 9 * points;
      simd::ResidentGemmArgs gemm{{safe_range.size(), channels, 0, nullptr, stride, nullptr, 0, nullptr, width}};
      gemm.b_stride = panel.width;
      if (joins_panels && panel_index == panels.first) {
        const PackedMatrix::Panel& next = filters_.panels()[++panel_index];
        gemm.narrow_panel = weights;
        weights += points * channels * panel.width;
        gemm.b_stride = next.width;
        panel.width += next.width;
        panel.columns.last = next.columns.last;
      }
      gemm.columns = panel.width;
      gemm.prefetch_bytes = channels * panel.width * sizeof(float);
      for (int64_t point = 0; point < points; ++point) {
        gemm.a = block.points + point * input_stride + safe_range.first * stride + panel.group * channels;
        gemm.b = weights;
        weights += channels * gemm.b_stride;
        gemm.prefetch_address = weights;
        gemm.c = outputs.data() + point * output_stride + safe_range.first * width;
        if (gemm.narrow_panel)
          OPWELD_SIMD(multiply_resident_panels)(gemm);
        else
          OPWELD_SIMD(multiply_panel)(gemm);
        if (gemm.narrow_panel) gemm.narrow_panel += channels * (panel.width - gemm.b_stride);
      }
      for (int64_t index = safe_range.first; index < safe_range.last; ++index)
        if (block.is_safe[index])
          store_tile(state, origins[index], panel, outputs.data() + index * width, output_stride);
    }
    if (!unsafe.empty()) convolve_directly(state, unsafe, panels);
  }

  void store_tile(const RunState& state, TileOrigin origin, const PackedMatrix::Panel& panel, float* points,
                  int64_t stride) const {
    simd::WinogradTile tile = make_output_tile(state, origin);
    tile.pixels += panel.columns.first;
    tile.channels = panel.columns.size();
    tile.points = points;
    tile.point_stride = stride;
    const simd::Epilogue epilogue =
        state.epilogue.get_register_epilogue(get_pixel_index(state, origin), panel.columns.first);
    OPWELD_SIMD(transform_output)(tile, filters_.matrix().get_bias(panel), epilogue,
                                  epilogue.addend_stride * state.conv.width.output);
    for (int row = 0; row < tile.bottom; ++row)
      state.epilogue.apply_remaining(tile.pixels + row * tile.row_stride, tile.pixel_stride,
                                     get_pixel_index(state, origin, row), panel.columns.first, tile.right,
                                     tile.channels);
  }

  // The guard's fallback: one indirect GEMM over padded copies of the tiles' inputs.
  void convolve_directly(const RunState& state, const std::vector<TileOrigin>& origins, Range panels) const {
    const int64_t input_size = state.size + 2, patch = input_size * input_size * channels_, stride = filters_.columns();
    const Scratch patches(origins.size() * patch), results(origins.size() * state.size * state.size * stride);
    const IndirectionBuffer indirection(
        {{3, 3, filters_.channels()}, {channels_, input_size * channels_, 1}},
        {{int64_t(origins.size()), state.size, state.size}, {patch, input_size * channels_, channels_}});
    for (size_t index = 0; index < origins.size(); ++index) {
      const simd::WinogradTile tile = make_input_tile(state, origins[index]);
      for (int64_t pixel = 0; pixel < input_size * input_size; ++pixel) {
        const int64_t y = pixel / input_size, x = pixel % input_size, start = index * patch + pixel * channels_;
        if (y >= tile.top && y < tile.bottom && x >= tile.left && x < tile.right)
          std::copy_n(tile.pixels + y * tile.row_stride + x * tile.pixel_stride, channels_, patches.data() + start);
        else
          std::fill_n(patches.data() + start, channels_, 0.0f);
      }
    }
    filters_.multiply({patches.data(), 0, indirection.row_offsets.data(), indirection.k_offsets.data()},
                      {0, int64_t(indirection.row_offsets.size())}, panels, results.data(), stride, {});
    const Range columns{filters_.panels()[panels.first].columns.first, filters_.panels()[panels.last - 1].columns.last};
    for (size_t index = 0; index < origins.size(); ++index) {
      const simd::WinogradTile tile = make_output_tile(state, origins[index]);
      for (int row = 0; row < tile.bottom; ++row) {
        float* const line = results.data() + (index * state.size + row) * state.size * stride + columns.first;
        state.epilogue.apply_all(line, stride, get_pixel_index(state, origins[index], row), columns.first, tile.right,
                                 columns.size());
        for (int x = 0; x < tile.right; ++x)
          std::copy_n(line + x * stride, columns.size(),
                      tile.pixels + row * tile.row_stride + x * tile.pixel_stride + columns.first);
      }
    }
  }

  // Returns [panels][points][channels][width].
  const float* get_transformed_weights(int size) const {
    std::lock_guard lock(mutex_);
    Tensor& cached = transformed_[size == 4];
    if (cached) return cached.data<float>();
    const std::vector<float> matrix = make_filter_transform(size);
    const Tensor result =
        Tensor::empty(DType::f32, {filters_.weight_count() / 9 * count_points(size)}, Lifetime::session);
    parallel_tasks(filters_.panels().size(), result.size(), [&](int64_t index, int) {
      const PackedMatrix::Panel& panel = filters_.panels()[index];
      OPWELD_SIMD(transform_filters)(result.data<float>() + panel.offset / sizeof(float) / 9 * count_points(size),
                                     reinterpret_cast<const float*>(filters_.matrix().get_weights(panel)),
                                     panel.width * filters_.channels(), matrix.data(), size + 2);
    });
    cached = result;
    return result.data<float>();
  }

  Window window_;
  PostOps post_ops_;
  Filters filters_;
  int64_t channels_, min_4x4_tiles_;
  std::optional<WinogradGuard> guard_;
  mutable std::mutex mutex_;
  mutable Tensor transformed_[2];
};

const KernelFactory factory("winograd_convolution", [](const Attributes& attributes) -> KernelPtr {
  return std::make_shared<Winograd>(attributes);
});

}  // namespace
}  // namespace opweld
