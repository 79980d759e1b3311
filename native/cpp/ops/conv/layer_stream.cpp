#include "ops/conv/layer_stream.h"

#include <cmath>
#include <numeric>
#include <optional>

#include "ops/conv/layer_timer.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace opweld {
namespace {

constexpr int64_t kTaskPixels = 192, kBandPixels = 768;
constexpr int64_t kWeightReadPixels = 8;   // reading a layer's weights takes as long as computing these
constexpr double kInputReadChannels = 16;  // reading pixels from another core takes as long as computing these
constexpr int64_t kBarrierWork = 8192;
// A thread that steals a band recomputes its halo, so a band has at least this many times a halo's work.
constexpr double kMinBandHalos = 4;
constexpr int64_t kTasksPerThread = 8, kMinTaskPanels = 4;

int64_t get_strip_rows(const ConvGeometry& geometry) {
  // A strided layer's strip is measured in its input, which the previous layer computes.
  const int64_t row_pixels = std::max(geometry.width.output, geometry.width.input * geometry.height.stride);
  const int64_t rows = divide_up(get_tuning_config().chain_strip_pixels, row_pixels);
  return 2 * rows > geometry.height.output ? geometry.height.output : rows;
}

// Returns how many input rows a layer needs at once.
int64_t get_ring_rows(const ConvGeometry& consumer) {
  const int64_t strip = get_strip_rows(consumer);
  if (consumer.input_row_ranges.empty())
    return std::min(consumer.height.get_input_range({0, strip}).size(), consumer.height.input);
  int64_t max_rows = 0;
  for (int64_t y = 0; y + strip <= consumer.height.output; ++y)
    max_rows = std::max(max_rows, consumer.get_input_rows({y, y + strip}).size());
  return max_rows;
}

int64_t get_row_floats(const ConvGeometry& geometry) {
  return geometry.width.output * get_aligned_pixel_stride(geometry.channels());
}

// Whether each output pixel reads only the input pixel of the same index.
bool is_pointwise(const ConvGeometry& geometry) {
  const auto is_identity = [](const WindowAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.pad_begin == 0 && axis.input == axis.output;
  };
  return geometry.input_row_ranges.empty() && is_identity(geometry.height) && is_identity(geometry.width);
}

// Consecutive layers that stream. Threads divide the last layer's pixels, which are numbered through the batch, into
// bands. Adjacent bands both compute the rows where their windows overlap: the halo.
class Segment {
 public:
  // The segment grows from its last layer to its first.
  void prepend_layer(const Layer& layer, const ConvGeometry& geometry) {
    const double layer_work = estimate_work(layer, geometry);
    work_ += layer_work;
    halo_work_ += layer_work / geometry.shape[0] * std::min(halo_rows_ / geometry.height.output, 1.0);
    if (geometry.input_row_ranges.empty()) {
      halo_rows_ = halo_rows_ * geometry.height.stride +
                   std::max<int64_t>(geometry.height.dilated_size() - geometry.height.stride, 0);
    } else {
      const int64_t middle = geometry.height.output / 2;
      halo_rows_ = halo_rows_ * geometry.height.input / geometry.height.output +
                   std::max<int64_t>(geometry.get_input_rows({middle, middle + 1}).size() - 1, 0);
    }
    cached_floats_ += layer.weight_count();
    if (first_) {
      cached_floats_ += get_ring_rows(*first_) * get_row_floats(geometry);
      has_halo_ |= !is_pointwise(*first_);
    } else {
      last_ = &geometry;
    }
    first_ = &geometry;
  }

  int64_t work() const { return work_; }
  bool has_halo() const { return has_halo_; }
  // Of a band's pixels.
  int64_t alignment() const { return has_halo_ ? last_->width.output : 1; }

  bool fits_cache() const {
    return cached_floats_ * sizeof(float) <=
           get_tuning_config().chain_l2_fraction * get_hardware_config().l2_cache_bytes;
  }

  // In the units of choose_thread_count.
  double estimate_time(int thread_count) const {
    const TiledAxis axis = get_axis();
    const int64_t partition_count = std::min<int64_t>(thread_count, axis.size);
    // A boundary between two images has no halo. Two threads share the cost of their one boundary by stealing.
    const double split_fraction = 1 - double(std::gcd(last_->shape[0], partition_count)) / partition_count;
    const double overhead = axis.tile_overhead * (split_fraction > 0 && thread_count > 2 ? 1 : split_fraction);
    const double time = (divide_up(axis.size, partition_count) + overhead) * work_ / axis.size;
    // A single layer can also be partitioned by its filters.
    return first_ == last_ ? std::min(time, 1.1 * work_ / thread_count) : time;
  }

  // Where more bands than threads cost little, they let a fast core steal from a slow one.
  int64_t choose_band_count(int thread_count) const {
    const TiledAxis axis = get_axis();
    const int64_t partition_count = choose_tile_count(thread_count, 1, axis);
    int64_t min_band_count = last_->shape[0];
    if (thread_count > 1 && !has_halo_) min_band_count = divide_up(axis.size, kBandPixels);
    if (thread_count > 1 && has_halo_) {
      const int64_t bands_per_thread = axis.size / partition_count / std::max(kMinBandHalos * axis.tile_overhead, 2.0);
      min_band_count = std::max(min_band_count, partition_count * std::min(bands_per_thread, kTasksPerThread));
    }
    return std::min(round_up(min_band_count, partition_count), axis.size);
  }

 private:
  TiledAxis get_axis() const {
    const int64_t item_count = last_->pixels() / alignment();
    return {item_count, has_halo_ ? halo_work_ * item_count / std::max(work_, 1.0) : kWeightReadPixels};
  }

  const ConvGeometry *first_ = nullptr, *last_ = nullptr;
  double work_ = 0, halo_work_ = 0, halo_rows_ = 0;
  int64_t cached_floats_ = 0;  // of weights and ring buffers
  bool has_halo_ = false;
};

bool is_empty(const ConvGeometry& geometry) {
  return geometry.height.input == 0 || geometry.width.input == 0 || geometry.pixels() == 0;
}

// Whether a layer can be part of a segment with others.
bool can_share_segment(const Layer& layer, const ConvGeometry& geometry) {
  // On small images a pass over the weights costs more than one over the pixels.
  return !is_empty(geometry) && (geometry.image_pixels() >= get_tuning_config().chain_strip_pixels ||
                                 layer.weight_count() * 16 <= get_hardware_config().l2_cache_bytes);
}

// Returns the time that it takes to write a layer's result to a tensor and to read it back, as the cache level
// depends on its size.
double estimate_transfer_time(const ConvGeometry& geometry, int thread_count) {
  const double floats = double(geometry.pixels()) * geometry.channels();
  const double cache_fraction = floats * sizeof(float) / get_hardware_config().l2_cache_bytes;
  const double work_per_float = cache_fraction <= 0.5 * thread_count ? 0.125 : cache_fraction <= 8 ? 0.5 : 1;
  return floats / thread_count * work_per_float + kBarrierWork;
}

// One thread's pass over a band of one image. Each layer requests its missing input rows from the previous one.
class Band {
 public:
  Band(const std::vector<Stage>& stages, const std::vector<ImageRows>& inputs, int64_t image, Range pixels,
       float* memory)
      : stages_(stages), inputs_(inputs), ring_ends_(stages.size()), image_(image), pixels_(pixels) {
    for (size_t index = 1; index < stages.size(); ++index) {
      inputs_[index].data = memory;
      memory += round_up(inputs_[index].ring_rows * inputs_[index].row_stride, 16);
    }
  }

  void compute_rows(size_t index, Range rows, const ImageRows& target) {
    const Stage& stage = stages_[index];
    const ConvGeometry& geometry = *stage.geometry;
    for (int64_t y = rows.first, count; y < rows.last; y += count) {
      count =
          std::min({rows.last - y, get_strip_rows(geometry), target.ring_rows - (y - target.first) % target.ring_rows});
      if (index > 0) fill_ring(index, geometry.get_input_rows({y, y + count}));
      const int64_t first = (image_ * geometry.height.output + y) * geometry.width.output;
      const Range pixels{std::max(first, pixels_.first), std::min(first + count * geometry.width.output, pixels_.last)};
      stage.run->compute_pixels(inputs_[index], pixels, {0, stage.layer->panel_count()},
                                target.get_row(image_, y) + (pixels.first - first) * target.pixel_stride,
                                target.pixel_stride);
    }
  }

 private:
  void fill_ring(size_t index, Range rows) {
    // If no row is retained, the ring restarts, so that a pointwise layer's input is contiguous.
    if (rows.first >= ring_ends_[index]) inputs_[index].first = ring_ends_[index] = rows.first;
    compute_rows(index - 1, {ring_ends_[index], rows.last}, inputs_[index]);
    ring_ends_[index] = rows.last;
  }

  const std::vector<Stage>& stages_;
  std::vector<ImageRows> inputs_;
  std::vector<int64_t> ring_ends_;
  int64_t image_;
  Range pixels_;  // no layer computes pixels outside them
};

void run_single_stage(const Stage& stage, const ImageRows& input, const ImageRows& result) {
  const ConvGeometry& geometry = *stage.geometry;
  const int64_t work = estimate_work(*stage.layer, geometry), threads = choose_thread_count(work),
                pixels = geometry.pixels();
  // With enough pixels, threads partition only those, so that consecutive layers split alike and results stay in their
  // core's cache.
  const int64_t panels = stage.layer->panel_count();
  const TiledAxis panel_axis{pixels < get_tuning_config().min_conv_block_pixels * threads ? panels : 1,
                             kInputReadChannels * panels / geometry.channels()};
  const Partition partition = choose_partition(threads, 1, {pixels, kWeightReadPixels}, panel_axis);
  const int64_t panel_chunks = partition.column_tile_count;
  const int64_t pixel_chunks = threads == 1 ? 1 : round_up(divide_up(pixels, kTaskPixels), partition.row_tile_count);
  // Where threads have few tasks, those are split by panels, so that a fast core can steal from a slow one.
  const int64_t tile_count = panel_chunks * pixel_chunks;
  const int64_t max_splits = threads == 1 ? 1 : std::max<int64_t>(kTasksPerThread * threads / tile_count, 1);
  const int64_t splits = std::clamp<int64_t>(panels / panel_chunks / kMinTaskPanels, 1, max_splits);
  parallel_tasks(tile_count * splits, work, [&](int64_t task, int) {
    const int64_t tile = task / splits;
    const Range chunk = Range{0, pixels}.part(tile % pixel_chunks, pixel_chunks);
    const Range task_panels = Range{0, panels}.part(tile / pixel_chunks, panel_chunks).part(task % splits, splits);
    stage.run->compute_pixels(input, chunk, task_panels, result.data + chunk.first * result.pixel_stride,
                              result.pixel_stride);
  });
}

}  // namespace

int64_t estimate_work(const Layer& layer, const ConvGeometry& geometry) {
  return (geometry.pixels() + kWeightReadPixels) * (layer.weight_count() / 16 + geometry.channels() / 2);
}

int64_t get_aligned_pixel_stride(int64_t channels) {
  const int64_t lanes = get_hardware_config().lanes;
  return channels < lanes ? channels : round_up(channels, lanes);
}

// Dynamic programming over the segments' boundaries, since a greedy choice would split at the widest tensors.
std::vector<int64_t> choose_segment_ends(const std::vector<const Layer*>& layers,
                                         const std::vector<ConvGeometry>& geometries,
                                         const std::vector<bool>& is_operand, int max_thread_count) {
  const int64_t count = layers.size();
  // For each layer, the best plan of the layers from there on, and the end of its first segment.
  std::vector<double> times(count + 1, INFINITY);
  std::vector<int64_t> ends(count);
  times[count] = 0;
  for (int64_t end = count; end > 0; --end) {
    if (is_empty(geometries[end - 1])) {
      times[end - 1] = times[end];
      ends[end - 1] = end;
      continue;
    }
    Segment segment;
    for (int64_t first = end - 1;; --first) {
      segment.prepend_layer(*layers[first], geometries[first]);
      if (first + 1 < end && !segment.fits_cache()) break;
      const int thread_count = choose_thread_count(segment.work(), max_thread_count);
      const double time =
          segment.estimate_time(thread_count) + estimate_transfer_time(geometries[end - 1], thread_count) + times[end];
      if (time < times[first]) {
        times[first] = time;
        ends[first] = end;
      }
      if (first == 0 || is_operand[first - 1] || !layers[first]->can_stream() ||
          !can_share_segment(*layers[first], geometries[first]) ||
          !can_share_segment(*layers[first - 1], geometries[first - 1]))
        break;
    }
  }
  return ends;
}

void run_stages(std::vector<Stage>& stages, const ImageRows& input, const ImageRows& result) {
  std::vector<ImageRows> inputs{input};
  int64_t floats = 0, work = 0;
  for (size_t index = 0; index < stages.size(); ++index) {
    Stage& stage = stages[index];
    if (index > 0) {
      const ConvGeometry& producer = *stages[index - 1].geometry;
      inputs.push_back({nullptr, 0, get_row_floats(producer), get_aligned_pixel_stride(producer.channels()), 1, 0,
                        get_ring_rows(*stage.geometry)});
      floats += round_up(inputs[index].ring_rows * inputs[index].row_stride, 16);
    }
    stage.run = attach_layer_timer(stage.layer->start_run(*stage.geometry, inputs[index], stage.epilogue));
    work += estimate_work(*stage.layer, *stage.geometry);
  }
  if (stages.size() == 1) return run_single_stage(stages[0], input, result);
  const ConvGeometry& last = *stages.back().geometry;
  Segment segment;
  for (auto stage = stages.rbegin(); stage != stages.rend(); ++stage)
    segment.prepend_layer(*stage->layer, *stage->geometry);
  const int64_t band_count = segment.choose_band_count(choose_thread_count(work)), alignment = segment.alignment();
  const int64_t width = last.width.output, image_pixels = last.image_pixels();
  parallel_queues(band_count, work, [&](TaskQueue& queue) {
    const Scratch rings(floats);
    std::optional<Band> band;
    for (int64_t task, next_pixel = 0; queue.pop_task(task);) {
      const Range items = Range{0, last.pixels() / alignment}.part(task, band_count);
      const Range pixels{items.first * alignment, items.last * alignment};
      for (int64_t image = pixels.first / image_pixels; image * image_pixels < pixels.last; ++image) {
        const Range rows{std::max<int64_t>(pixels.first - image * image_pixels, 0) / width,
                         divide_up(std::min(pixels.last - image * image_pixels, image_pixels), width)};
        // A band that continues the previous one finds its halo in the ring buffers.
        if (!segment.has_halo() || rows.first == 0 || pixels.first != next_pixel)
          band.emplace(stages, inputs, image, segment.has_halo() ? Range{0, INT64_MAX} : pixels, rings.data());
        band->compute_rows(stages.size() - 1, rows, result);
      }
      next_pixel = pixels.last;
    }
  });
}

}  // namespace opweld
