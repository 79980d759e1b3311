#include "ukernels/taps.h"

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

template <class Read>
OPWELD_INLINE auto sum_weighted(const Taps& rows, const Taps& columns, Read read) {
  decltype(read(0)) total{};
  for (const Tap* row = rows.items; row < rows.items + rows.count; ++row) {
    decltype(total) sum{};
    for (const Tap* column = columns.items; column < columns.items + columns.count; ++column)
      sum += read(row->pixel * rows.stride + column->pixel * columns.stride) * column->weight;
    total += sum * row->weight;
  }
  return total;
}

// Computes kRows rows at once, which hides the FMA latency. kSize == 0 means any kernel size.
template <int kRows, int kSize>
void filter_rows(const Filter filter, float* target, const float* source, int64_t stride, int64_t columns) {
  const int64_t height = kSize ? kSize : filter.height, width = kSize ? kSize : filter.width;
  for_vectors(columns, [&](int64_t offset, int lanes) {
    Vec sums[kRows];
    OPWELD_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row] = splat(filter.bias);
    for (int64_t kernel_y = 0; kernel_y < height; ++kernel_y)
      for (int64_t kernel_x = 0; kernel_x < width; ++kernel_x) {
        const float weight = filter.weights[(kernel_y * width + kernel_x) * filter.stride];
        OPWELD_UNROLL
        for (int row = 0; row < kRows; ++row)
          sums[row] += load(source + (row + kernel_y) * stride + offset + kernel_x) * weight;
      }
    OPWELD_UNROLL
    for (int row = 0; row < kRows; ++row) store(target + row * columns + offset, sums[row], lanes);
  });
}

}  // namespace

template <Isa>
[[gnu::flatten]] void filter_plane(const Filter& filter, float* target, const float* source, int64_t stride,
                                   int64_t rows, int64_t columns) {
  constexpr int kRows = 4;
  for (; rows >= kRows; rows -= kRows, target += kRows * columns, source += kRows * stride)
    filter.height == 3 && filter.width == 3 ? filter_rows<kRows, 3>(filter, target, source, stride, columns)
                                            : filter_rows<kRows, 0>(filter, target, source, stride, columns);
  for (; rows > 0; --rows, target += columns, source += stride)
    filter_rows<1, 0>(filter, target, source, stride, columns);
}

template <Isa>
[[gnu::flatten]] void sum_taps(float* target, const float* image, int64_t channels, int64_t channel_stride,
                               const Taps& rows, const Taps& columns) {
  if (channel_stride == 1)
    return for_vectors(channels, [&](int64_t channel, int lanes) {
      store(target + channel,
            sum_weighted(rows, columns, [=](int64_t offset) { return load(image + channel + offset, lanes); }), lanes);
    });
  using Float4 = float __attribute__((vector_size(16)));  // four channels share one loop over the taps
  int64_t channel = 0;
  for (; channel + 4 <= channels; channel += 4, image += 4 * channel_stride) {
    const Float4 sums = sum_weighted(rows, columns, [=](int64_t offset) {
      const float* const first = image + offset;
      return Float4{first[0], first[channel_stride], first[2 * channel_stride], first[3 * channel_stride]};
    });
    __builtin_memcpy(target + channel, &sums, sizeof sums);
  }
  for (; channel < channels; ++channel, image += channel_stride)
    target[channel] = sum_weighted(rows, columns, [=](int64_t offset) { return image[offset]; });
}

template <Isa>
[[gnu::flatten]] void resample_rows(const Interpolation& table, float* target, const float* source, int64_t begin,
                                    int64_t end) {
  const auto [length, inner, size, count, indices, weights] = table;
  const float* plane = source + begin / size * length * inner;
  for (int64_t row = begin, output_index = begin % size; row < end; ++row) {
    float* output = target + row * inner;
    // Taps come in pairs, which halves the passes over the row.
    for (int64_t first = output_index * count, tap = first; tap < first + count; tap += 2) {
      const float *a = plane + indices[tap] * inner, *b = plane + indices[tap + 1] * inner;
      const float a_weight = weights[tap], b_weight = weights[tap + 1];
      for_vectors(inner, [=](int64_t offset, int lanes) {
        const Vec pair = load(a + offset, lanes) * a_weight + load(b + offset, lanes) * b_weight;
        store(output + offset, tap == first ? pair : load(output + offset, lanes) + pair, lanes);
      });
    }
    if (++output_index == size) {
      output_index = 0;
      plane += length * inner;
    }
  }
}

template <Isa>
[[gnu::flatten]] void resample_lines(const Interpolation& table, float* target, const float* source, int64_t outer) {
  constexpr int64_t kBlock = 16;  // lines that share the set-up of a tap, and stay in cache
  const int64_t length = table.length, size = table.size, count = table.count;
  for (; outer > 0; outer -= kBlock, source += kBlock * length, target += kBlock * size)
    for_vectors(size, [&](int64_t offset, int lanes) {
      for (int64_t tap = 0; tap < count; ++tap) {
        const int64_t* indices = table.indices + offset * count + tap;
        const int64_t first = indices[0];
        IntVec permutation{};
        Vec weights{};
        bool fits_two_vectors = true;
        for (int lane = 0; lane < lanes; ++lane) {
          fits_two_vectors &= uint64_t(indices[lane * count] - first) < 2 * kLanes;
          permutation[lane] = indices[lane * count] - first;
          weights[lane] = table.weights[(offset + lane) * count + tap];
        }
        const int low = min<int64_t>(length - first, kLanes), high = min<int64_t>(length - first - low, kLanes);
        for (int64_t line = 0; line < min(outer, kBlock); ++line) {
          const float* input = source + line * length;
          float* output = target + line * size + offset;
          Vec values{};
          if (fits_two_vectors)
            values = shuffle(load(input + first, low), load(input + first + low, high), permutation);
          else
            for (int lane = 0; lane < lanes; ++lane) values[lane] = input[indices[lane * count]];
          store(output, tap ? load(output, lanes) + values * weights : values * weights, lanes);
        }
      }
    });
}

OPWELD_INSTANTIATE(filter_plane);
OPWELD_INSTANTIATE(sum_taps);
OPWELD_INSTANTIATE(resample_rows);
OPWELD_INSTANTIATE(resample_lines);

}  // namespace opweld::simd
