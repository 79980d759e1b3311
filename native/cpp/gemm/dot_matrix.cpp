#include "gemm/dot_matrix.h"

#include <cstring>
#include <forward_list>
#include <mutex>

#include "runtime/copy.h"

namespace opweld {
namespace {

using simd::Dot;

// Each k-group holds the weights of consecutive k. K is not blocked, since the int32 sums are not stored.
template <class Source, class Packed>
Format make_interleaved_format(const char* name) {
  constexpr int kKr = 4 / sizeof(Packed);
  Format format{name, simd::kMaxMr, simd::get_nr(active_isa()), int64_t{1} << 40};
  format.kr = kKr;
  format.a_element_size = 1;
  format.get_block_bytes = [](int64_t kc, int64_t width) { return kc / kKr * width * 4; };
  format.pack_weights = [](char* target, char* weights, Range k_range, int64_t width, const float*) {
    Packed* packed = reinterpret_cast<Packed*>(target);
    const Source* source = reinterpret_cast<const Source*>(weights);
    for (int64_t k = 0; k < k_range.size(); k += kKr, source += kKr * width, packed += kKr * width)
      for (int64_t column = 0; column < width; ++column)
        for (int row = 0; row < kKr; ++row) packed[column * kKr + row] = source[row * width + column];
  };
  return format;
}

// Returns the weights as [K, columns], with each segment padded to a multiple of `kr`.
Tensor make_padded_matrix(const Tensor& weights, int64_t kr) {
  const Tensor source = weights.transposed({1, 2, 0, 3});
  Dims shape = source.dims;
  shape[1] = round_up(shape[1], kr);
  const Dims flat{shape[0] * shape[1], shape[2] * shape[3]};
  const char sign_bit = weights.dtype == DType::u8 ? 0x80 : 0;
  if (shape == source.dims && !sign_bit) return reshape_tensor(source, flat);
  const Tensor copy = Tensor::empty(weights.dtype, shape);
  char *const bytes = copy.bytes, *const end = bytes + copy.size() * get_element_size(copy.dtype);
  std::memset(bytes, sign_bit, end - bytes);
  copy_into(copy.sliced(1, 0, source.dims[1]), source);
  std::transform(bytes, end, bytes, [sign_bit](char byte) { return byte ^ sign_bit; });
  return reshape_tensor(copy, flat);
}

// 255 * 128 fits in 16 bits, and 255 * 129 does not.
bool can_saturate(int8_t first, int8_t second) { return std::abs(first + second) > 128; }

// Appends its simd::Spills and the limits of its chains to each panel.
Format with_spills(Format format, int64_t segment_size) {
  struct SpillStorage {
    std::mutex mutex;
    std::forward_list<std::vector<int32_t>> all;
  };
  format.pack_weights = [=, pack = format.pack_weights, storage = std::make_shared<SpillStorage>()](
                            char* target, char* weights, Range k_range, int64_t width, const float* bias) {
    pack(target, weights, k_range, width, bias);
    std::vector<int32_t> entries;
    simd::Spills spills{};
    for (int64_t column = 0, lanes = get_hardware_config().lanes; column < width; column += lanes)
      for (int64_t k = 0; k < k_range.size(); k += 4) {
        int8_t* const row = reinterpret_cast<int8_t*>(target) + k * width + 4 * column;
        int8_t spilled[4 * get_lane_count(Isa::avx512)];
        int has_spill = 0;
        for (int64_t index = 0; index < 4 * lanes; index += 2) {
          spilled[index] = 0;
          has_spill |= spilled[index + 1] = can_saturate(row[index], row[index + 1]) ? row[index + 1] : 0;
          row[index + 1] -= spilled[index + 1];
        }
        if (!has_spill) continue;
        entries.insert(entries.end(), {int32_t(k / segment_size), int32_t(k % segment_size)});
        entries.resize(entries.size() + lanes);
        std::memcpy(&entries[entries.size() - lanes], spilled, 4 * lanes);
        ++spills.counts[column / lanes];
      }
    spills.entries = entries.data();
    new (target + k_range.size() * width) simd::Spills(spills);
    OPWELD_SIMD(compute_chain_limits)(reinterpret_cast<int32_t*>(target + k_range.size() * width + simd::kSpillsBytes),
                                      reinterpret_cast<int32_t*>(target), k_range.size() / simd::kChainBytes, width);
    const std::lock_guard lock(storage->mutex);
    storage->all.push_front(std::move(entries));
  };
  format.get_block_bytes = [](int64_t kc, int64_t width) {
    return kc * width + simd::kSpillsBytes + round_up(4 * (kc / simd::kChainBytes + simd::kChainPadding), 64);
  };
  return format;
}

Format make_dot_format(Dot dot, int64_t segment_size) {
  switch (dot) {
    case Dot::u8s8_vnni: return make_interleaved_format<int8_t, int8_t>("int8 VNNI");
    case Dot::u8s8: return with_spills(make_interleaved_format<int8_t, int8_t>("int8"), round_up(segment_size, 4));
    case Dot::s16: return make_interleaved_format<int8_t, int16_t>("int8 as int16");
    case Dot::bf16: return make_interleaved_format<uint16_t, uint16_t>("bfloat16");
    case Dot::depthwise: return make_interleaved_format<int32_t, int32_t>("int8 depthwise");
  }
  __builtin_unreachable();
}

PackedMatrix pack_dot_weights(Dot dot, const Tensor& weights, const Tensor& bias, Lifetime lifetime) {
  check(weights.size() > 0, "expected non-empty weights; got the shape ", weights.dims);
  const Format format = make_dot_format(dot, weights.dims[2]);
  const Tensor matrix = make_padded_matrix(weights, format.kr);
  PackedMatrix packed(format, {matrix.dims[0], matrix.dims[1], weights.dims[0]}, bias, lifetime);
  if (dot == Dot::u8s8)
    packed.pack_uncached({matrix});  // each panel holds the address of its spills
  else
    packed.pack({matrix});
  return packed;
}

}  // namespace

bool can_run(Dot dot) {
  const Isa isa = active_isa();
  switch (dot) {
    case Dot::u8s8_vnni:
      return isa != Isa::baseline && cpu_has(isa == Isa::avx512 ? Extension::avx512_vnni : Extension::avx2_vnni);
    case Dot::u8s8: return isa != Isa::baseline;
    case Dot::bf16: return isa == Isa::avx512 && cpu_has(Extension::avx512_bf16);
    default: return true;
  }
}

Dot select_exact_dot(const Tensor& weights) {
  if (can_run(Dot::u8s8_vnni)) return Dot::u8s8_vnni;
  if (!can_run(Dot::u8s8)) return Dot::s16;
  const Tensor matrix = to_dense(make_padded_matrix(weights, 4));
  const int8_t* row = reinterpret_cast<const int8_t*>(matrix.bytes);
  const int64_t columns = matrix.dims[1], width = get_hardware_config().lanes;
  int64_t spills = 0;
  for (int64_t k = 0; k < matrix.dims[0]; k += 4, row += 4 * columns)
    for (int64_t first = 0; first < columns; first += width) {
      int spill = 0;
      for (const int8_t *weight = row + first, *end = row + std::min(first + width, columns); weight < end; ++weight)
        spill |= can_saturate(weight[0], weight[columns]) + can_saturate(weight[2 * columns], weight[3 * columns]);
      spills += spill;
    }
  return spills > get_tuning_config().max_spill_fraction * matrix.dims[0] / 4 * divide_up(columns, width) ? Dot::s16
                                                                                                          : Dot::u8s8;
}

DotMatrix::DotMatrix(Dot dot, const Tensor& weights, const Tensor& bias, Lifetime lifetime)
    : dot_(dot), packed_(pack_dot_weights(dot, weights, bias, lifetime)) {}

void DotMatrix::multiply(MatmulArgs args, const simd::DotParams& params) const {
  const GemmUkernel ukernel = [&](const simd::GemmArgs& gemm) { OPWELD_SIMD(multiply_dots)({gemm, &params}, dot_); };
  args.ukernel = &ukernel;
  packed_.multiply(args);
}

}  // namespace opweld
