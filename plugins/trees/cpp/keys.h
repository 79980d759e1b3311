// An order-preserving map from floats to unsigned integer keys. One key comparison covers every branch mode and
// missing values, and is independent of the floating-point mode, such as denormals-are-zero.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace trees {

// In ascending key order: -inf, finite values with -0 just below +0, +inf, and then every NaN.
template <class Real>
struct Keys {
  using Key = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  static constexpr int kSignBit = 8 * sizeof(Key) - 1;
  static constexpr Key kInfinityBits = (~Key{0} >> 1) & (~Key{0} << (std::numeric_limits<Real>::digits - 1));
  static constexpr Key kKeyBias = ~kInfinityBits;
  static constexpr Key kFirstNaN = kInfinityBits - kKeyBias + 1;

  [[gnu::always_inline]] static Key get_bits(const Real* value) {
    Key bits;
    std::memcpy(&bits, value, sizeof bits);
    return bits;
  }

  // The key plus kKeyBias.
  [[gnu::always_inline]] static Key to_biased_key(const Real* value) {
    const Key bits = get_bits(value);
    return bits ^ (Key(std::make_signed_t<Key>(bits) >> kSignBit) >> 1);
  }

  [[gnu::always_inline]] static Key to_key(Real value) { return to_biased_key(&value) - kKeyBias; }

  // The lowest key whose value is >= bound, or > bound if `is_strict`.
  static Key find_lower_bound(double bound, bool is_strict) {
    const Real nearest = static_cast<Real>(bound);
    const Key key = to_key(nearest), zero = to_key(0), is_zero = key == zero || key == zero - 1;
    if (is_strict ? nearest > bound : nearest >= bound) return is_zero ? zero - 1 : key;
    return (is_zero ? zero : key) + 1;
  }
};

}  // namespace trees
