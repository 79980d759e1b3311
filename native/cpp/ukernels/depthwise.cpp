#include "ukernels/depthwise.h"

#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

constexpr int kMinTilePixels = 4;
constexpr int kAddressGroup = 3;  // inputs that indexed addressing reaches from one pointer
constexpr bool kHasFreeMasks = kIsa == Isa::avx512;
constexpr int64_t kBlockChannels = 64;  // whose weights and windows stay in the first-level cache along a row

// The cases that a tile handles. Each includes the previous ones.
enum class TileKind {
  interior,
  padded,  // the first and last kKernel - 1 inputs may be padding
  partial  // any input may be padding, and the tile and the last vector may be partial
};

// Computes one vector of channels at a time. Each input is loaded once per row, for all windows that contain it.
// kKernel == 0 means any kernel size.
template <int kKernel, int kStride, int kPixels, TileKind kKind>
[[gnu::noinline]] void convolve_tile(const DepthwiseRow& row, int64_t column, int64_t pixels, int64_t channel,
                                     int64_t end, Prefetch& prefetch) {
  constexpr bool kIsPartial = kKind == TileKind::partial;
  constexpr int kInputs = (kPixels - 1) * kStride + kKernel;
  const int64_t start = column * row.stride - row.pad_begin, pixel_stride = row.pixel_stride;
  const int64_t first_inside = -start, end_inside = row.width - start;
  const auto is_inside = [&](int64_t offset) OPWELD_INLINED {
    if (kKind == TileKind::interior) return true;
    return ((!kIsPartial && offset >= kKernel - 1) || offset >= first_inside) &&
           ((!kIsPartial && offset <= kInputs - kKernel) || offset < end_inside);
  };
  const float* const* const rows = row.rows;
  const int64_t row_count = row.row_count, first_offset = row.offset + start * pixel_stride;
  float* const target = row.target + (column - row.first) * row.target_stride;
  const float* vector_weights = row.weights + channel / kLanes * row.weights_stride;
  for (; channel < end; channel += kLanes, vector_weights += row.weights_stride) {
    const int lanes = kIsPartial || kHasFreeMasks ? min<int64_t>(kLanes, end - channel) : kLanes;
    if (prefetch.stride) {
      const char *line = prefetch.next, *const end_line = prefetch.next += prefetch.stride * pixels;
      for (; line < end_line; line += kCacheLine) __builtin_prefetch(line, 0, 2);
    }
    const float* weights = vector_weights;
    Vec sums[kPixels];
    OPWELD_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) sums[pixel] = load(row.bias + channel);
    for (int64_t index = 0; index < row_count; ++index) {
      const float* source = rows[index] + (first_offset + channel);
      if constexpr (kKernel == 0) {
        for (int64_t tap = 0; tap < row.kernel; ++tap, weights += kLanes) {
          OPWELD_UNROLL
          for (int pixel = 0; pixel < kPixels; ++pixel)
            if (const int64_t offset = pixel * row.stride + tap * row.dilation; is_inside(offset))
              sums[pixel] += load(source + offset * pixel_stride, lanes) * load(weights);
        }
      } else {
        Vec taps[kKernel];
        OPWELD_UNROLL
        for (int tap = 0; tap < kKernel; ++tap, weights += kLanes) taps[tap] = load(weights);
        // Every pixel adds its taps in the same order, so results do not depend on the tiling.
        OPWELD_UNROLL
        for (int offset = 0; offset < kInputs; ++offset) {
          if (offset % kAddressGroup == 0) {
            source += offset ? kAddressGroup * pixel_stride : 0;
            asm("" : "+r"(source));  // or the compiler holds each address in a register of its own
          }
          if (!is_inside(offset)) continue;
          const Vec value = load(source + offset % kAddressGroup * pixel_stride, lanes);
          OPWELD_UNROLL
          for (int tap = 0; tap < kKernel; ++tap)
            if (offset >= tap && (offset - tap) % kStride == 0 && (offset - tap) / kStride < kPixels)
              sums[(offset - tap) / kStride] = multiply_add(value, taps[tap], sums[(offset - tap) / kStride]);
        }
      }
    }
    const auto visit_pixels = [&](auto* data, int64_t stride, auto visit) OPWELD_INLINED {
      for_each_tile_vector<kPixels, 1>(data + channel, stride, lanes,
                                       [&](int pixel, auto* address, int) OPWELD_INLINED {
                                         if (!kIsPartial || pixel < pixels) visit(sums[pixel], address);
                                       });
    };
    if (row.epilogue.addend)
      visit_pixels(row.epilogue.addend + (column - row.first) * row.epilogue.addend_stride, row.epilogue.addend_stride,
                   [&](Vec& sum, const float* address) OPWELD_INLINED { sum += load(address, lanes); });
    apply_activation(sums, row.epilogue, channel, lanes);
    visit_pixels(target, row.target_stride,
                 [&](Vec sum, float* address) OPWELD_INLINED { store(address, sum, lanes); });
  }
}

template <int kKernel, int kStride, int kPixels>
OPWELD_INLINE auto select_padded_tile(int64_t pixels) {
  if constexpr (kPixels > kMinTilePixels)
    if (pixels < kPixels) return select_padded_tile<kKernel, kStride, kPixels - 1>(pixels);
  return &convolve_tile<kKernel, kStride, kPixels, TileKind::padded>;
}

template <int kKernel, int kStride>
void convolve_row(const DepthwiseRow& row) {
  // The sums share the registers with one row of taps and one input, and then with the activation's constants.
  constexpr int kMaxPixels = kKernel == 0 ? 8 : get_register_count(kIsa) > 16 ? 12 : 11 - kKernel / 2;
  // The stride is per vector of results.
  const int64_t vector_count = (row.last - row.first) * ((row.channels + kLanes - 1) / kLanes);
  Prefetch prefetch{reinterpret_cast<const char*>(row.prefetch_address),
                    row.prefetch_floats ? (row.prefetch_floats * 4 + vector_count - 1) / vector_count : 0};
  const int64_t block = kKernel > 3 ? kBlockChannels : row.channels;
  for (int64_t first = 0; first < row.channels; first += block) {
    const int64_t end = min(first + block, row.channels), vector_end = kHasFreeMasks ? end : end / kLanes * kLanes;
    for (int64_t column = row.first, pixels; column < row.last; column += pixels) {
      // The last two tiles have equal sizes, since a small tile is bound by FMA latency.
      const int64_t remaining = row.last - column;
      pixels = remaining >= 2 * kMaxPixels ? kMaxPixels : remaining > kMaxPixels ? (remaining + 1) / 2 : remaining;
      const int64_t start = column * row.stride - row.pad_begin;
      const int64_t padding =
          max(-start, start + (pixels - 1) * row.stride + (row.kernel - 1) * row.dilation + 1 - row.width);
      auto convolve = &convolve_tile<kKernel, kStride, kMaxPixels, TileKind::partial>;
      if (vector_end < end) convolve(row, column, pixels, vector_end, end, prefetch);
      if constexpr (kKernel > 0)
        if (padding < kKernel && pixels >= kMinTilePixels)
          convolve = select_padded_tile<kKernel, kStride, kMaxPixels>(pixels);
      if (padding <= 0 && pixels == kMaxPixels)
        convolve = &convolve_tile<kKernel, kStride, kMaxPixels, TileKind::interior>;
      convolve(row, column, pixels, first, vector_end, prefetch);
    }
  }
}

// With stride 1, the outputs of one phase modulo the dilation form an undilated convolution.
DepthwiseRow remove_dilation(DepthwiseRow row, int64_t phase) {
  const int64_t dilation = row.dilation, start = row.first + phase - row.pad_begin,
                remainder = (start % dilation + dilation) % dilation;
  row.offset += remainder * row.pixel_stride;
  row.pixel_stride *= dilation;
  row.width = (row.width - remainder + dilation - 1) / dilation;
  row.pad_begin = (remainder - start) / dilation;
  row.dilation = 1;
  row.prefetch_floats /= dilation;
  row.prefetch_address += phase * row.prefetch_floats;
  row.last = (row.last - row.first - phase + dilation - 1) / dilation;
  row.first = 0;
  row.target += phase * row.target_stride;
  row.target_stride *= dilation;
  if (row.epilogue.addend) row.epilogue.addend += phase * row.epilogue.addend_stride;
  row.epilogue.addend_stride *= dilation;
  return row;
}

}  // namespace

template <Isa>
void convolve_depthwise(const DepthwiseRow& row) {
  if (row.stride == 1 && row.dilation > 1 && row.last - row.first >= row.dilation * kMinTilePixels) {
    for (int64_t phase = 0; phase < row.dilation; ++phase) convolve_depthwise<kIsa>(remove_dilation(row, phase));
    return;
  }
  const auto has_window = [&](int kernel, int stride) {
    return row.kernel == kernel && row.stride == stride && row.dilation == 1;
  };
  if (has_window(3, 1)) return convolve_row<3, 1>(row);
  if (has_window(3, 2)) return convolve_row<3, 2>(row);
  if (has_window(5, 1)) return convolve_row<5, 1>(row);
  if (has_window(5, 2)) return convolve_row<5, 2>(row);
  if (has_window(7, 1)) return convolve_row<7, 1>(row);
  convolve_row<0, 0>(row);
}

OPWELD_INSTANTIATE(convolve_depthwise);

}  // namespace opweld::simd
