#include "ops/tensor/scalar_ops.h"

#include <cmath>
#include <limits>

#include "runtime/copy.h"
#include "runtime/widest.h"
#include "ukernels/half.h"

namespace opweld {
namespace {

constexpr int64_t kMinVectorColumns = 8;

// The compiler vectorizes the loops with constant strides.
template <class T, class Function>
Tensor map_pairs(const Tensor& a, const Tensor& b, Function function) {
  using Result = decltype(function(T{}, T{}));
  return map_tensors(kDTypeOf<Result>, {&a, &b}, 2, [&](const Tile& tile) {
    const int64_t columns = tile.columns, x_stride = tile.views[1].column_stride,
                  y_stride = tile.views[2].column_stride;
    if (columns < std::min(tile.rows, kMinVectorColumns)) {  // make the longer loop the inner one
      const int64_t rows = tile.rows,
                    row_strides[] = {tile.views[0].row_stride, tile.views[1].row_stride, tile.views[2].row_stride};
      for (int64_t column = 0; column < columns; ++column) {
        Result* const output = tile.views[0].row<Result>(0) + column;
        const T *x = tile.views[1].row<T>(0) + column * x_stride, *y = tile.views[2].row<T>(0) + column * y_stride;
        for (int64_t row = 0; row < rows; ++row)
          output[row * row_strides[0]] = function(x[row * row_strides[1]], y[row * row_strides[2]]);
      }
      return;
    }
    for (int64_t row = 0; row < tile.rows; ++row) {
      Result* output = tile.views[0].row<Result>(row);
      const T *x = tile.views[1].row<T>(row), *y = tile.views[2].row<T>(row);
      if (x_stride == 1 && y_stride == 1 && columns >= kMinVectorColumns) {
        with_widest_vectors([=] {
          for (int64_t column = 0; column < columns; ++column) output[column] = function(x[column], y[column]);
        });
      } else if (const T scalar = *y; x_stride == 1 && y_stride == 0) {
        for (int64_t column = 0; column < columns; ++column) output[column] = function(x[column], scalar);
      } else {
        for (int64_t column = 0; column < columns; ++column)
          output[column] = function(x[column * x_stride], y[column * y_stride]);
      }
    }
  });
}

// A unary operator receives its input as both operands. A variadic one is folded from the left.
template <class... Types, class Function>
KernelPtr make_binary_kernel(Function function) {
  return make_function_kernel(Layout::strided, Layout::strided, [function](Call& call) {
    for (size_t index = call.inputs.size() > 1; index < std::max<size_t>(call.inputs.size(), 1); ++index) {
      const Tensor &a = index > 1 ? call.output() : call.input(0), &b = call.input(index);
      check(a.dtype == b.dtype, "the element types ", a.dtype, " and ", b.dtype, " differ");
      dispatch_type<Types...>(a.dtype, [&](auto zero) { call.output() = map_pairs<decltype(zero)>(a, b, function); });
    }
  });
}

template <class Function>
KernelPtr make_numeric_kernel(Function function) {
  return make_binary_kernel<float, double, int64_t, int32_t, int8_t, uint8_t>(function);
}

template <class Function>
KernelPtr make_arithmetic_kernel(Function function) {
  return make_binary_kernel<double, int64_t, int32_t, int8_t, uint8_t>(
      [function](auto x, auto y) -> decltype(x) { return function(x, y); });
}

template <class Function>
KernelPtr make_bitwise_kernel(Function function) {
  return make_binary_kernel<int64_t, int32_t, int8_t, uint8_t>(
      [function](auto x, auto y) -> decltype(x) { return function(x, y); });
}

KernelPtr make_clip() {
  const KernelPtr bounds[] = {make_scalar_op({{{"op", {"Max"}}}}), make_scalar_op({{{"op", {"Min"}}}})};
  return make_function_kernel(Layout::strided, Layout::strided, [=](Call& call) {
    call.output() = call.input(0);
    for (int side = 0; side < 2; ++side) {
      if (!call.has(1 + side)) continue;
      Call inner{{call.output(), reshape_tensor(call.input(1 + side), {})}, {Tensor()}};
      bounds[side]->run(inner);
      call.output() = inner.output();
    }
  });
}

template <class T>
T compute_power(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (exponent < 0) return base == 1 || base == T(-1) ? (exponent % 2 ? base : 1) : 0;
    T result = 1;
    for (; exponent > 0; exponent /= 2) {
      result *= exponent % 2 ? base : 1;
      base *= base;
    }
    return result;
  } else {
    return std::pow(base, exponent);
  }
}

template <class T>
T divide_checked(T x, T y) {
  if constexpr (std::is_integral_v<T>) {
    check(y != 0, "integer division by zero");
    if (std::is_signed_v<T> && y == T(-1)) return -x;  // the minimum integer divided by -1 would trap
  }
  return x / y;
}

template <class T>
T compute_remainder(T x, T y, bool sign_of_dividend) {
  T remainder;
  if constexpr (std::is_integral_v<T>)
    remainder = x - divide_checked(x, y) * y;
  else
    remainder = std::fmod(x, y);
  if (!sign_of_dividend && remainder == 0 && std::is_floating_point_v<T>) return std::copysign(0.0, y);
  return !sign_of_dividend && remainder != 0 && (remainder < 0) != (y < 0) ? remainder + y : remainder;
}

template <class To, class From>
To convert_scalar(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    // Out of range is undefined in C++; this is what x86 gives.
    using Integer = std::conditional_t<sizeof(To) == 8, int64_t, int32_t>;
    constexpr Integer kLowest = std::numeric_limits<Integer>::min();
    return static_cast<To>(static_cast<Integer>(std::abs(value) < -From(kLowest) ? value : From(kLowest)));
  } else {
    return static_cast<To>(value);
  }
}

template <class To, class From>
void convert_row(To* target, const From* source, int64_t count) {
  // Before AVX-512, vectors convert only int32, which most int64 fit.
  if constexpr (std::is_same_v<From, int64_t> && std::is_floating_point_v<To>) {
    uint64_t overflow_bits = 0;
    for (int64_t column = 0; column < count; ++column) {
      target[column] = int32_t(source[column]);
      overflow_bits |= source[column] - INT32_MIN;
    }
    if (!(overflow_bits >> 32)) return;
  }
  for (int64_t column = 0; column < count; ++column) target[column] = convert_scalar<To>(source[column]);
}

template <class To, class From>
Tensor convert_tensor(const Tensor& tensor) {
  return map_tensors(kDTypeOf<To>, {&tensor}, 1, [](const Tile& tile) {
    const int64_t columns = tile.columns, stride = tile.views[1].column_stride;
    for (int64_t row = 0; row < tile.rows; ++row) {
      To* target = tile.views[0].row<To>(row);
      const From* source = tile.views[1].row<From>(row);
      if (stride == 1)
        with_widest_vectors([=] { convert_row(target, source, columns); });
      else
        for (int64_t column = 0; column < columns; ++column)
          target[column] = convert_scalar<To>(source[column * stride]);
    }
  });
}

bool is_short(DType dtype) { return dtype == DType::i16 || dtype == DType::u16; }

// Between T and a 16-bit integer type.
template <class T>
Tensor cast_short(const Tensor& tensor, DType to) {
  if (to == DType::i16) return convert_tensor<int16_t, T>(tensor);
  if (to == DType::u16) return convert_tensor<uint16_t, T>(tensor);
  return tensor.dtype == DType::i16 ? convert_tensor<T, int16_t>(tensor) : convert_tensor<T, uint16_t>(tensor);
}

bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

// Between float32 and a type of 16 bits.
Tensor cast_half(const Tensor& tensor, DType to) {
  const Tensor source = tensor.is_compact() ? tensor : copy_to_dense(tensor);
  const Tensor result = Tensor::allocate_in_order(to, source.dims, source.memory_order());
  const bool is_bfloat16 = to == DType::bf16 || source.dtype == DType::bf16;
  parallel_for(source.size(), source.size(), [&](int64_t begin, int64_t end) {
    const auto get_half_data = [&](const Tensor& operand) {
      return reinterpret_cast<uint16_t*>(operand.bytes) + begin;
    };
    if (to == DType::f32)
      OPWELD_SIMD(convert_half_to_float)(result.data<float>() + begin, get_half_data(source), end - begin, is_bfloat16);
    else
      OPWELD_SIMD(convert_float_to_half)(get_half_data(result), source.data<float>() + begin, end - begin, is_bfloat16);
  });
  return result;
}

}  // namespace

KernelPtr make_scalar_op(const Attributes& attributes) {
  const std::string& op = attributes["op"].text();
  const bool fmod = attributes.integer("fmod", 0);
  if (op == "Add") return make_arithmetic_kernel([](auto x, auto y) { return x + y; });
  if (op == "Sub") return make_arithmetic_kernel([](auto x, auto y) { return x - y; });
  if (op == "Mul") return make_arithmetic_kernel([](auto x, auto y) { return x * y; });
  if (op == "Div") return make_arithmetic_kernel([](auto x, auto y) { return divide_checked(x, y); });
  if (op == "Min") return make_arithmetic_kernel([](auto x, auto y) { return minimum(x, y); });
  if (op == "Max") return make_arithmetic_kernel([](auto x, auto y) { return maximum(x, y); });
  if (op == "Pow") return make_arithmetic_kernel([](auto x, auto y) { return compute_power(x, y); });
  if (op == "Clip") return make_clip();
  if (op == "BitwiseAnd") return make_bitwise_kernel([](auto x, auto y) { return x & y; });
  if (op == "BitwiseOr") return make_bitwise_kernel([](auto x, auto y) { return x | y; });
  if (op == "BitwiseXor") return make_bitwise_kernel([](auto x, auto y) { return x ^ y; });
  if (op == "BitwiseNot") return make_bitwise_kernel([](auto x, auto) { return ~x; });
  if (op == "Neg") return make_arithmetic_kernel([](auto x, auto) { return -x; });
  if (op == "Abs") return make_arithmetic_kernel([](auto x, auto) { return x > 0 ? x : 0 - x; });
  if (op == "Sign")
    return make_numeric_kernel([](auto x, auto) -> decltype(x) { return x != x ? x : (x > 0) - (x < 0); });
  if (op == "Mod") return make_numeric_kernel([fmod](auto x, auto y) { return compute_remainder(x, y, fmod); });
  if (op == "Less") return make_numeric_kernel([](auto x, auto y) { return x < y; });
  if (op == "LessOrEqual") return make_numeric_kernel([](auto x, auto y) { return x <= y; });
  if (op == "Greater") return make_numeric_kernel([](auto x, auto y) { return x > y; });
  if (op == "GreaterOrEqual") return make_numeric_kernel([](auto x, auto y) { return x >= y; });
  if (op == "Equal")
    return make_binary_kernel<float, double, int64_t, int32_t, int8_t, uint8_t, bool>(
        [](auto x, auto y) { return x == y; });
  if (op == "IsNaN") return make_binary_kernel<float, double>([](auto x, auto) { return x != x; });
  if (op == "IsInf")
    return make_binary_kernel<float, double>(
        [detects_negative = attributes.integer("detect_negative", 1) != 0,
         detects_positive = attributes.integer("detect_positive", 1) != 0](auto x, auto) -> bool {
          return (detects_negative & (x == -INFINITY)) | (detects_positive & (x == INFINITY));
        });
  if (op == "And") return make_binary_kernel<bool>([](bool x, bool y) -> bool { return x & y; });
  if (op == "Or") return make_binary_kernel<bool>([](bool x, bool y) -> bool { return x | y; });
  if (op == "Xor") return make_binary_kernel<bool>([](bool x, bool y) { return x != y; });
  if (op == "Not") return make_binary_kernel<bool>([](bool x, bool) { return !x; });
  fail("unsupported scalar operator '", op, "'");
}

KernelPtr make_where(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::strided, [](Call& call) {
    const Tensor &condition = call.input(0), &a = call.input(1), &b = call.input(2);
    condition.data<bool>();
    check(a.dtype == b.dtype, "the element types ", a.dtype, " and ", b.dtype, " differ");
    dispatch_element_size(a.dtype, [&](auto zero) {
      using T = decltype(zero);
      call.output() = map_tensors(a.dtype, {&condition, &a, &b}, 2, [](const Tile& tile) {
        const TileView conditions = tile.views[1], x = tile.views[2], y = tile.views[3];
        for (int64_t row = 0, columns = tile.columns; row < tile.rows; ++row) {
          T* output = tile.views[0].row<T>(row);
          const uint8_t* condition_row = conditions.row<uint8_t>(row);
          const T *first = x.row<T>(row), *second = y.row<T>(row);
          for (int64_t column = 0; column < columns; ++column) {
            const T mask = -T(condition_row[column * conditions.column_stride] != 0);  // no branch to mispredict
            output[column] = (first[column * x.column_stride] & mask) | (second[column * y.column_stride] & ~mask);
          }
        }
      });
    });
  });
}

Tensor cast(const Tensor& tensor, DType to) {
  if (tensor.dtype == to) return tensor;
  if (is_half(tensor.dtype) || is_half(to)) {
    const bool is_direct = tensor.dtype == DType::f32 || to == DType::f32;
    return is_direct ? cast_half(tensor, to) : cast(cast(tensor, DType::f32), to);
  }
  // 16-bit integers convert directly only to and from float32 and int32, which limits the template instantiations.
  if (is_short(tensor.dtype) || is_short(to)) {
    const DType other = is_short(to) ? tensor.dtype : to;
    if (other != DType::f32 && other != DType::i32) return cast(cast(tensor, DType::i32), to);
    return other == DType::f32 ? cast_short<float>(tensor, to) : cast_short<int32_t>(tensor, to);
  }
  Tensor result;
  dispatch_numeric_type(tensor.dtype, [&](auto from) {
    // The compiler does not vectorize loads of bool.
    using From = std::conditional_t<std::is_same_v<decltype(from), bool>, uint8_t, decltype(from)>;
    dispatch_numeric_type(to, [&](auto zero) {
      if constexpr (!std::is_same_v<decltype(zero), decltype(from)>)
        result = convert_tensor<decltype(zero), From>(tensor);
    });
  });
  return result;
}

KernelPtr make_cast(const Attributes& attributes) {
  return make_function_kernel(
      Layout::strided, Layout::strided,
      [to = parse_dtype(attributes["to"].text())](Call& call) { call.output() = cast(call.input(0), to); });
}

static const KernelFactory factories[] = {{"scalar_op", make_scalar_op}, {"where", make_where}, {"cast", make_cast}};

}  // namespace opweld
