#include "ukernels/rotary.h"

#include "ukernels/vec.h"

namespace opweld::simd {

template <Isa>
[[gnu::flatten]] void rotate_heads(const Rotation& rotation, int64_t head_count, float* target, int64_t target_stride,
                                   const float* x, int64_t x_stride, const float* cos, int64_t cos_stride,
                                   const float* sin, int64_t sin_stride) {
  const int64_t pair_count = rotation.pair_count, second_offset = rotation.per_pair ? 0 : pair_count;
  const auto load_table = [&](const float* table, int64_t offset, int lanes) {
    if (!rotation.per_pair) return load(table + offset, lanes);
    const Vec entries = load(table + offset / 2, lanes / 2);
    return shuffle(entries, entries, make_lane_indices() >> 1);
  };
  for (; head_count-- > 0; target += target_stride, x += x_stride, cos += cos_stride, sin += sin_stride) {
    if (rotation.interleaved)
      for_vectors(2 * pair_count, [&](int64_t offset, int lanes) {
        const Vec input = load(x + offset, lanes), swapped = shuffle(input, input, make_lane_indices() ^ 1);
        const Vec rotated = (make_lane_indices() & 1) ? swapped : -swapped;
        store(target + offset, input * load_table(cos, offset, lanes) + rotated * load_table(sin, offset, lanes),
              lanes);
      });
    else
      for_vectors(pair_count, [&](int64_t offset, int lanes) {
        const Vec a = load(x + offset, lanes), b = load(x + pair_count + offset, lanes);
        store(target + offset, a * load(cos + offset, lanes) - b * load(sin + offset, lanes), lanes);
        store(target + pair_count + offset,
              b * load(cos + second_offset + offset, lanes) + a * load(sin + second_offset + offset, lanes), lanes);
      });
    for_vectors(rotation.head_size - 2 * pair_count, [&](int64_t offset, int lanes) {
      store(target + 2 * pair_count + offset, load(x + 2 * pair_count + offset, lanes), lanes);
    });
  }
}

OPWELD_INSTANTIATE(rotate_heads);

}  // namespace opweld::simd
