// Computes consecutive layers from one tensor to the next, with only ring buffers of a few rows between them.
#pragma once

#include "ops/conv/layer.h"

namespace opweld {

struct Stage {
  const Layer* layer;
  std::unique_ptr<Layer> bound_layer;  // owns the layer, if it is this request's copy
  const ConvGeometry* geometry;
  ImageEpilogue epilogue;
  std::unique_ptr<LayerRun> run;
};

// Returns the pixel stride of an intermediate image: whole vectors, unless `channels` is less than one.
int64_t get_aligned_pixel_stride(int64_t channels);

// In the units of choose_thread_count.
int64_t estimate_work(const Layer& layer, const ConvGeometry& geometry);

// Divides the layers into segments, within which they stream. Returns the end of the segment that starts at each index.
// `is_operand` marks the results that a later layer reads as a tensor.
std::vector<int64_t> choose_segment_ends(const std::vector<const Layer*>& layers,
                                         const std::vector<ConvGeometry>& geometries,
                                         const std::vector<bool>& is_operand, int max_thread_count);

void run_stages(std::vector<Stage>& stages, const ImageRows& input, const ImageRows& result);

}  // namespace opweld
