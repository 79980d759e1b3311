#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include "runtime/error.h"

namespace opweld {

// `none` is an omitted input. `object` is whatever only Python kernels can read: strings, sequences, 4-bit types.
enum class DType : uint8_t { none, object, f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64, boolean };

struct DTypeInfo {
  const char* name;  // NumPy's
  int size;
};

inline constexpr DTypeInfo kDTypes[] = {{"none", 0},     {"object", 0}, {"float32", 4}, {"float64", 8}, {"float16", 2},
                                        {"bfloat16", 2}, {"int8", 1},   {"int16", 2},   {"int32", 4},   {"int64", 8},
                                        {"uint8", 1},    {"uint16", 2}, {"uint32", 4},  {"uint64", 8},  {"bool", 1}};

inline int get_element_size(DType dtype) { return kDTypes[static_cast<int>(dtype)].size; }
inline const char* get_dtype_name(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }
inline std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << get_dtype_name(dtype); }

inline DType parse_dtype(const std::string& name) {
  for (size_t index = 0; index < std::size(kDTypes); ++index)
    if (name == kDTypes[index].name) return static_cast<DType>(index);
  return DType::object;
}

template <class T>
inline constexpr DType kDTypeOf = DType::object;
template <>
inline constexpr DType kDTypeOf<float> = DType::f32;
template <>
inline constexpr DType kDTypeOf<double> = DType::f64;
template <>
inline constexpr DType kDTypeOf<int8_t> = DType::i8;
template <>
inline constexpr DType kDTypeOf<int16_t> = DType::i16;
template <>
inline constexpr DType kDTypeOf<uint16_t> = DType::u16;
template <>
inline constexpr DType kDTypeOf<int32_t> = DType::i32;
template <>
inline constexpr DType kDTypeOf<int64_t> = DType::i64;
template <>
inline constexpr DType kDTypeOf<uint8_t> = DType::u8;
template <>
inline constexpr DType kDTypeOf<bool> = DType::boolean;

[[noreturn, gnu::cold]] inline void raise_dtype_error(DType actual, std::initializer_list<DType> supported) {
  std::string names;
  for (DType dtype : supported) names += (names.empty() ? "" : ", ") + std::string(get_dtype_name(dtype));
  fail("the element type ", actual, " is not supported; expected one of ", names);
}

// Calls `function` with a zero of the type among `Types` that matches `dtype`.
template <class... Types, class Function>
void dispatch_type(DType dtype, Function&& function) {
  const auto try_type = [&](auto zero) {
    if (dtype == kDTypeOf<decltype(zero)>) function(zero);
    return dtype == kDTypeOf<decltype(zero)>;
  };
  if (!(try_type(Types{}) || ...)) raise_dtype_error(dtype, {kDTypeOf<Types>...});
}

template <class Function>
void dispatch_numeric_type(DType dtype, Function&& function) {
  dispatch_type<float, double, int64_t, int32_t, int8_t, uint8_t, bool>(dtype, function);
}

// For code that only moves elements: an unsigned type of the same width.
template <class Function>
void dispatch_element_size(DType dtype, Function&& function) {
  switch (get_element_size(dtype)) {
    case 1: return function(uint8_t{});
    case 2: return function(uint16_t{});
    case 4: return function(uint32_t{});
    case 8: return function(uint64_t{});
    default: fail("expected a numeric tensor; got ", dtype);
  }
}

}  // namespace opweld
