#include "ukernels/winograd.h"

#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

constexpr float kNear2 = kNearPoint * kNearPoint, kFar2 = kFarPoint * kFarPoint;

OPWELD_INLINE void to_points(const Vec (&d)[4], Vec (&points)[4]) {
  points[0] = d[0] - d[2];
  points[1] = d[1] + d[2];
  points[2] = d[2] - d[1];
  points[3] = d[3] - d[1];
}

OPWELD_INLINE void to_points(const Vec (&d)[6], Vec (&points)[6]) {
  const Vec near_even = d[4] - d[2] * kFar2, near_odd = d[3] - d[1] * kFar2;
  const Vec far_even = d[4] - d[2] * kNear2, far_odd = d[3] - d[1] * kNear2;
  points[0] = d[4] - d[2] * (kNear2 + kFar2) + d[0] * (kNear2 * kFar2);
  points[1] = near_even + near_odd * kNearPoint;
  points[2] = near_even - near_odd * kNearPoint;
  points[3] = far_even + far_odd * kFarPoint;
  points[4] = far_even - far_odd * kFarPoint;
  points[5] = d[5] - d[3] * (kNear2 + kFar2) + d[1] * (kNear2 * kFar2);
}

OPWELD_INLINE void to_pixels(const Vec (&m)[4], Vec (&pixels)[2]) {
  pixels[0] = m[0] + m[1] + m[2];
  pixels[1] = m[1] - m[2] + m[3];
}

OPWELD_INLINE void to_pixels(const Vec (&m)[6], Vec (&pixels)[4]) {
  const Vec near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
  pixels[0] = m[0] + near_even + far_even;
  pixels[1] = near_odd * kNearPoint + far_odd * kFarPoint;
  pixels[2] = near_even * kNear2 + far_even * kFar2;
  pixels[3] = m[5] + near_odd * (kNear2 * kNearPoint) + far_odd * (kFar2 * kFarPoint);
}

// Only kAtEdge handles padding and a partial vector.
template <int kPoints, bool kAtEdge>
Vec transform_input_channels(const WinogradTile tile, int64_t channel, int64_t end, const float* gains, float scale) {
  Vec squares{};
  for (; channel < end; channel += kLanes) {
    const int lanes = kAtEdge ? min<int64_t>(kLanes, end - channel) : kLanes;
    Vec intermediate[kPoints][kPoints];
    IntVec max_bits{};  // compared as integers, so that NaN is the maximum
    OPWELD_UNROLL
    for (int row = 0; row < kPoints; ++row) {
      const float* source = tile.pixels + row * tile.row_stride + channel;
      asm("" : "+r"(source));  // or the compiler keeps all the addresses, on the stack
      Vec line[kPoints];
      IntVec row_max_bits{};
      OPWELD_UNROLL
      for (int column = 0; column < kPoints; ++column) {
        const bool is_inside =
            !kAtEdge || (row >= tile.top && row < tile.bottom && column >= tile.left && column < tile.right);
        line[column] = is_inside ? load(source + column * tile.pixel_stride, lanes) : Vec{};
        if (!kAtEdge && column >= 2)
          __builtin_prefetch(source + (column + kPoints - 2) * tile.pixel_stride);  // the next tile
        const IntVec size = (IntVec)abs(line[column]);
        row_max_bits = column ? max(row_max_bits, size) : size;
      }
      max_bits = max(max_bits, row_max_bits);
      asm("" : OPWELD_VECTOR(max_bits));  // or the compiler keeps all the inputs until the end, on the stack
      to_points(line, intermediate[row]);
    }
    float* target = tile.points + channel;
    OPWELD_UNROLL
    for (int column = 0; column < kPoints; ++column) {
      Vec line[kPoints], points[kPoints];
      OPWELD_UNROLL
      for (int row = 0; row < kPoints; ++row) line[row] = intermediate[row][column];
      to_points(line, points);
      OPWELD_UNROLL
      for (int row = 0; row < kPoints; ++row, target += tile.point_stride) {
        asm("" : "+r"(target));
        store(target, points[row]);
      }
    }
    const Vec error_bound = (Vec)max_bits * clamp(load(gains + channel, lanes) * scale, 0x1p-112f, 0x1p127f);
    squares += error_bound * error_bound;
  }
  return squares;
}

template <int kPoints>
float transform_input_tile(const WinogradTile& tile, const float* gains, float scale) {
  const bool is_inside = tile.top <= 0 && tile.left <= 0 && tile.bottom >= kPoints && tile.right >= kPoints;
  const int64_t interior_end = is_inside ? tile.channels / kLanes * kLanes : 0;
  return reduce_add_lanes(transform_input_channels<kPoints, false>(tile, 0, interior_end, gains, scale) +
                          transform_input_channels<kPoints, true>(tile, interior_end, tile.channels, gains, scale));
}

template <int kSize>
void transform_output_tile(const WinogradTile tile, const float* bias, const Epilogue epilogue,
                           int64_t addend_row_stride) {
  constexpr int kPoints = kSize + 2;
  for (int64_t channel = 0; channel < tile.channels; channel += kLanes) {
    const int lanes = min<int64_t>(kLanes, tile.channels - channel);
    const float* source = tile.points + channel;
    const Vec channel_bias = bias ? load(bias + channel) : Vec{};
    Vec intermediate[kPoints][kSize];
    OPWELD_UNROLL
    for (int column = 0; column < kPoints; ++column) {
      Vec line[kPoints];
      OPWELD_UNROLL
      for (int row = 0; row < kPoints; ++row, source += tile.point_stride) {
        asm("" : "+r"(source));
        line[row] = load(source);
      }
      to_pixels(line, intermediate[column]);
    }
    OPWELD_UNROLL
    for (int row = 0; row < kSize; ++row) {
      if (row >= tile.bottom) break;
      Vec line[kPoints], pixels[kSize];
      OPWELD_UNROLL
      for (int column = 0; column < kPoints; ++column) line[column] = intermediate[column][row];
      to_pixels(line, pixels);
      OPWELD_UNROLL
      for (int column = 0; column < kSize; ++column) {
        pixels[column] += channel_bias;
        if (epilogue.addend && column < tile.right)
          pixels[column] +=
              load(epilogue.addend + row * addend_row_stride + column * epilogue.addend_stride + channel, lanes);
      }
      apply_activation(pixels, epilogue, channel, lanes);
      OPWELD_UNROLL
      for (int column = 0; column < kSize; ++column)
        if (column < tile.right)
          store(tile.pixels + row * tile.row_stride + column * tile.pixel_stride + channel, pixels[column], lanes);
    }
  }
}

}  // namespace

// Points are numbered column by column.
template <Isa>
float transform_input(const WinogradTile& tile, const float* gains, float scale) {
  return (tile.size == 2 ? transform_input_tile<4> : transform_input_tile<6>)(tile, gains, scale);
}

template <Isa>
float sum_weighted_magnitudes(const float* x, const float* weights, int64_t count) {
  Vec sum{};
  for_vectors(count,
              [&](int64_t index, int lanes) { sum += abs(load(x + index, lanes)) * load(weights + index, lanes); });
  return reduce_add_lanes(sum);
}

template <Isa>
void transform_output(const WinogradTile& tile, const float* bias, const Epilogue& epilogue,
                      int64_t addend_row_stride) {
  (tile.size == 2 ? transform_output_tile<2> : transform_output_tile<4>)(tile, bias, epilogue, addend_row_stride);
}

template <Isa>
void transform_filters(float* target, const float* source, int64_t count, const float* matrix, int points) {
  // Works in chunks that stay in cache, with few memory streams at a time.
  constexpr int kChunkVectors = 16, kTaps = 3;
  for (int64_t first = 0; first < count; first += kChunkVectors * kLanes) {
    const int vectors = min<int64_t>(kChunkVectors, (count - first) / kLanes);
    for (int row = 0; row < points; ++row) {
      Vec intermediate[kTaps][kChunkVectors] = {};
      for (int column = 0; column < kTaps; ++column)
        for (int k = 0; k < kTaps; ++k)
          for (int index = 0; index < vectors; ++index)
            intermediate[column][index] +=
                load(source + (k * kTaps + column) * count + first + index * kLanes) * matrix[row * kTaps + k];
      for (int column = 0; column < points; ++column)
        for (int index = 0; index < vectors; ++index) {
          Vec sum{};
          for (int k = 0; k < kTaps; ++k) sum += intermediate[k][index] * matrix[column * kTaps + k];
          store(target + (row * points + column) * count + first + index * kLanes, sum);
        }
    }
  }
}

OPWELD_INSTANTIATE(transform_input);
OPWELD_INSTANTIATE(sum_weighted_magnitudes);
OPWELD_INSTANTIATE(transform_output);
OPWELD_INSTANTIATE(transform_filters);

}  // namespace opweld::simd
