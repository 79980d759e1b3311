#include "ops/conv/patches.h"

#include "ops/tensor/elementwise.h"
#include "runtime/copy.h"
#include "runtime/tuning.h"
#include "ukernels/rows.h"

namespace opweld {

Tensor pack_by_taps(const Tensor& weights, int64_t groups, Lifetime lifetime) {
  check(weights.rank() > 2 && groups > 0 && weights.dims[0] % groups == 0,
        "expected weights of rank 3 or more whose first dimension is divisible by group=", groups, "; got the shape ",
        weights.dims);
  const int64_t filters = weights.dims[0] / groups, taps = weights.dims.slice(2, weights.rank()).product();
  const Tensor split = reshape_tensor(weights, {groups, filters, weights.dims[1], taps});
  return reshape_tensor(copy_to_dense(split.transposed({0, 3, 2, 1}), lifetime),
                        {groups, taps * weights.dims[1], filters});
}

Tensor make_biased_image(Tensor sums, const Dims& shape, const Tensor& bias) {
  check(!bias || bias.dims == Dims{shape[1]}, "the bias has the shape ", bias.dims, ", not ", Dims{shape[1]});
  const int last = shape.size() - 1;
  sums = reshape_tensor(sums, shape.permuted(get_channels_last_order(shape.size())));
  if (bias) sums = run_program({{{simd::MapKind::add}, 0, 1}}, {&sums, &bias});
  return sums.transposed(Dims{0, last} + make_identity_order(last).slice(1, last));
}

int64_t get_patches_per_chunk(int64_t floats) {
  const TuningConfig& tuning = get_tuning_config();
  return std::max(tuning.min_im2col_patches, tuning.im2col_floats * choose_thread_count(INT64_MAX) / floats);
}

Patches::Patches(const WindowGeometry& geometry, int64_t channels, int64_t first, int64_t count) {
  const int last = geometry.input.size() - 1;
  const int64_t width = geometry.input[last], taps = geometry.kernel[last], dilation = geometry.dilations[last];
  const int64_t lines = geometry.kernel.product() / taps, columns = geometry.output[last];
  for (int64_t done = 0, pixels; done < count; done += pixels) {
    const int64_t first_column = (first + done) % width;
    pixels = std::min(width - first_column, count - done);
    for (int64_t line = 0; line < lines; ++line) {
      int64_t row = (first + done) / width, remainder = line, start = 0, stride = columns;
      bool is_inside = true;
      for (int axis = last - 1; axis >= 0; row /= geometry.input[axis], remainder /= geometry.kernel[axis--]) {
        const int64_t position = row % geometry.input[axis] * geometry.strides[axis] - geometry.pad_begin[axis] +
                                 remainder % geometry.kernel[axis] * geometry.dilations[axis];
        is_inside &= position >= 0 && position < geometry.output[axis];
        start += position * stride;
        stride *= geometry.output[axis];
      }
      start += row * stride;
      const int64_t contiguous_taps = dilation == 1 ? taps : 1;
      for (int64_t pixel = 0; is_inside && pixel < pixels; ++pixel)
        for (int64_t tap = 0; tap < taps; tap += contiguous_taps) {
          const int64_t position =
              (first_column + pixel) * geometry.strides[last] - geometry.pad_begin[last] + tap * dilation;
          const int64_t begin = std::max<int64_t>(position, 0), end = std::min(position + contiguous_taps, columns);
          const int64_t source = ((done + pixel) * lines + line) * taps + tap + begin - position;
          if (begin < end)
            segments_.push_back({source * channels, (start + begin) * channels, (end - begin) * channels});
        }
    }
  }
}

// Segments overlap, so each thread takes a range of the images, and adds the part of each segment within it.
void Patches::add_to(float* images, const float* patches) const {
  int64_t low = INT64_MAX, high = 0, work = 0;
  for (const Segment& segment : segments_) {
    low = std::min(low, segment.image_offset);
    high = std::max(high, segment.image_offset + segment.length);
    work += segment.length;
  }
  if (segments_.empty()) return;
  const auto add = OPWELD_SIMD(add_row);
  parallel_for(high - low, work / 2, [&](int64_t begin, int64_t end) {
    for (const Segment& segment : segments_)
      if (const int64_t first = std::max(segment.image_offset, low + begin),
          last = std::min(segment.image_offset + segment.length, low + end);
          first < last)
        add(images + first, patches + segment.patch_offset + first - segment.image_offset, last - first);
  });
}

void Patches::copy_from(const float* images, float* patches) const {
  parallel_for(segments_.size(), segments_.size() * 16, [&](int64_t begin, int64_t end) {
    for (const Segment* segment = &segments_[begin]; begin < end; ++begin, ++segment)
      std::copy_n(images + segment->image_offset, segment->length, patches + segment->patch_offset);
  });
}

}  // namespace opweld
