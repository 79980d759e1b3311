#include "ops/tensor/reduce.h"

#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "ops/tensor/elementwise.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "runtime/range.h"

namespace opweld {
namespace {

void reduce_floats(float* output, const float* input_data, const AxisSplit& shape, Fold fold) {
  if (shape.inner == 1)
    return parallel_for(shape.outer, shape.outer * shape.length / 2, [&](int64_t begin, int64_t end) {
      OPWELD_SIMD(reduce_each_row)(fold, output + begin, input_data + begin * shape.length, end - begin, shape.length);
    });
  shape.for_each_column_tile(1, [&](int64_t outer_index, int64_t first, int64_t columns) {
    OPWELD_SIMD(reduce_each_column)(fold, output + outer_index * shape.inner + first,
                                    input_data + outer_index * shape.length * shape.inner + first, shape.length,
                                    shape.inner, columns);
  });
}

template <class T, class Combine>
void reduce_scalars(T* output, const T* input_data, const AxisSplit& shape, T start, Combine combine) {
  const int64_t length = shape.length, inner = shape.inner;
  if (inner == 1)
    return parallel_for(shape.outer, shape.outer * length, [=](int64_t begin, int64_t end) {
      for (; begin < end; ++begin)
        output[begin] = std::accumulate(input_data + begin * length, input_data + (begin + 1) * length, start, combine);
    });
  shape.for_each_column_tile(1, [=](int64_t outer_index, int64_t first, int64_t columns) {
    T* target = output + outer_index * inner + first;
    const T* source = input_data + outer_index * length * inner + first;
    std::fill_n(target, columns, start);
    for (int64_t row = 0; row < length; ++row, source += inner)
      for (int64_t column = 0; column < columns; ++column) target[column] = combine(target[column], source[column]);
  });
}

template <class T>
void reduce_scalars(T* output, const T* input_data, const AxisSplit& shape, Fold fold) {
  using Limits = std::numeric_limits<T>;
  const T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  const T lowest = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  if (fold == Fold::max)
    return reduce_scalars(output, input_data, shape, lowest, [](T a, T b) { return maximum(a, b); });
  if (fold == Fold::min)
    return reduce_scalars(output, input_data, shape, highest, [](T a, T b) { return minimum(a, b); });
  if (fold == Fold::product) return reduce_scalars(output, input_data, shape, T{1}, std::multiplies<T>());
  if (fold == Fold::squares)
    return reduce_scalars(output, input_data, shape, T{0}, [](T sum, T x) -> T { return sum + x * x; });
  if (fold == Fold::magnitudes)
    return reduce_scalars(output, input_data, shape, T{0}, [](T sum, T x) -> T { return sum + (x < 0 ? -x : x); });
  reduce_scalars(output, input_data, shape, T{0}, std::plus<T>());
}

// Writes the row index of each column's extreme. The indices are int32, so that the loop is vectorized with floats.
template <class T, class Compare>
void find_column_extremes(int64_t* output, const T* input_data, int64_t length, int64_t stride, int64_t columns,
                          Compare is_better) {
  T best_values[simd::kMaxReducedColumns];
  int32_t best_indices[simd::kMaxReducedColumns];
  std::copy_n(input_data, columns, best_values);
  std::fill_n(best_indices, columns, 0);
  for (int32_t row = 1; row < length; ++row)
    for (int64_t column = 0; column < columns; ++column) {
      const T value = input_data[row * stride + column], extreme = best_values[column];
      const int32_t mask = -int32_t{is_better(value, extreme)};
      best_indices[column] = (row & mask) | (best_indices[column] & ~mask);
      best_values[column] = is_better(value, extreme) ? value : extreme;
    }
  std::copy_n(best_indices, columns, output);
}

// Returns the index of the row's first extreme, or -1 if the row contains NaN.
int64_t find_extreme(const float* row, int64_t length, Fold fold) {
  float extreme;
  OPWELD_SIMD(reduce_each_row)(fold, &extreme, row, 1, length);
  return OPWELD_SIMD(find_in_row)(row, length, extreme);
}

Tensor remove_axes(const Tensor& tensor, unsigned axes) {
  Dims shape;
  for (int axis = 0; axis < tensor.rank(); ++axis)
    if (!(axes >> axis & 1)) shape.push_back(tensor.dims[axis]);
  return reshape_tensor(tensor, shape);
}

using Kind = simd::MapKind;
using Reduction = std::function<Tensor(const Tensor&, unsigned)>;

Reduction make_reduction(Fold fold, Kind post_op = Kind::identity) {
  return [=](const Tensor& x, unsigned axes) {
    const Tensor reduced = reduce(x, axes, fold);
    return post_op == Kind::identity ? reduced : run_program({{{post_op}, 0, 0}}, {&reduced});
  };
}

Tensor reduce_mean(const Tensor& x, unsigned axes) {
  const Tensor sums = reduce(x, axes, Fold::sum);
  const int64_t size = sums.size(), count = size ? x.size() / size : 0;
  dispatch_type<float, double, int64_t, int32_t>(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    const T divisor = std::is_integral_v<T> ? std::max<T>(count, 1) : count;
    parallel_for(size, size, [&](int64_t begin, int64_t end) {
      std::for_each(sums.data<T>() + begin, sums.data<T>() + end, [divisor](T& sum) { sum /= divisor; });
    });
  });
  return sums;
}

Tensor reduce_log_sum_exp(const Tensor& x, unsigned axes) {
  // The shift is clipped to finite values, because inf - inf is NaN.
  constexpr float kMaxFloat = std::numeric_limits<float>::max();
  const Tensor extreme = reduce(x, axes, Fold::max),
               shift = run_program({{{Kind::clip, -kMaxFloat, kMaxFloat}, 0, 0}}, {&extreme});
  const Tensor total = reduce(run_program({{{Kind::sub}, 0, 1}, {{Kind::exp}, 2, 2}}, {&x, &shift}), axes, Fold::sum);
  return run_program({{{Kind::log}, 0, 0}, {{Kind::add}, 2, 1}}, {&total, &shift});
}

const Reduction& find_reduction(const std::string& op) {
  static const std::map<std::string, Reduction> reductions = {{"ReduceSum", make_reduction(Fold::sum)},
                                                              {"ReduceMean", reduce_mean},
                                                              {"ReduceMax", make_reduction(Fold::max)},
                                                              {"ReduceMin", make_reduction(Fold::min)},
                                                              {"ReduceProd", make_reduction(Fold::product)},
                                                              {"ReduceL1", make_reduction(Fold::magnitudes)},
                                                              {"ReduceL2", make_reduction(Fold::squares, Kind::sqrt)},
                                                              {"ReduceSumSquare", make_reduction(Fold::squares)},
                                                              {"ReduceLogSum", make_reduction(Fold::sum, Kind::log)},
                                                              {"ReduceLogSumExp", reduce_log_sum_exp}};
  return reductions.at(op);
}

}  // namespace

void AxisSplit::for_each_column_tile(int cost, Callback<int64_t, int64_t, int64_t> body) const {
  if (outer == 0 || inner == 0) return;
  const int64_t work = outer * length * inner * cost;
  constexpr int64_t kGroupColumns = 16;  // a cache line of floats
  const int64_t group_count = divide_up(inner, kGroupColumns),
                min_tile_count = divide_up(inner, simd::kMaxReducedColumns);
  const int64_t tile_count = choose_tile_count(choose_thread_count(work), outer, {group_count, 1, min_tile_count});
  parallel_for(outer * tile_count, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      if (tile_count == 1) {  // divisions would dominate short rows
        body(task, 0, inner);
        continue;
      }
      const Range groups = Range{0, group_count}.part(task % tile_count, tile_count);
      const int64_t first = groups.first * kGroupColumns;
      body(task / tile_count, first, std::min(groups.last * kGroupColumns, inner) - first);
    }
  });
}

Tensor reduce(const Tensor& input, unsigned axes, Fold fold) {
  if (input.dtype == DType::boolean) return cast(reduce(cast(input, DType::u8), axes, fold), DType::boolean);
  // The reduced axes are usually adjacent in memory order. Otherwise they are transposed to the end.
  Dims order = input.memory_order(), output_shape = input.dims;
  const auto is_retained = [&](int64_t axis) { return !(axes >> axis & 1); };
  auto first = std::find_if_not(order.begin(), order.end(), is_retained),
       last = std::find_if(first, order.end(), is_retained);
  if (!std::all_of(last, order.end(), is_retained)) {
    first = std::stable_partition(order.begin(), order.end(), is_retained);
    last = order.end();
  }
  for (auto axis = first; axis != last; ++axis) output_shape[*axis] = 1;
  const Tensor source = to_dense(input.transposed(order));
  const int begin = first - order.begin(), end = last - order.begin();
  const Dims& dims = source.dims;
  const AxisSplit shape(
      {dims.slice(0, begin).product(), dims.slice(begin, end).product(), dims.slice(end, dims.size()).product()}, 1);
  const Tensor result = Tensor::allocate_in_order(input.dtype, output_shape, order);
  if (input.dtype == DType::f32)
    reduce_floats(result.data<float>(), source.data<float>(), shape, fold);
  else
    dispatch_type<double, int64_t, int32_t, int8_t, uint8_t>(input.dtype, [&](auto zero) {
      reduce_scalars(result.data<decltype(zero)>(), source.data<decltype(zero)>(), shape, fold);
    });
  return result;
}

KernelPtr make_reduce(const Attributes& attributes) {
  const Reduction reduction = find_reduction(attributes["op"].text());
  const bool keeps_dims = attributes.integer("keepdims", 1),
             is_noop_without_axes = attributes.integer("noop_with_empty_axes", 0);
  return make_function_kernel(Layout::strided, Layout::dense, [=](Call& call) {
    const Tensor& input = call.input(0);
    unsigned axes = 0;
    if (call.has(1))
      for (int64_t axis : call.input(1).to_dims()) axes |= 1u << normalize_axis(axis, input.rank());
    if (!axes && !is_noop_without_axes) axes = (1u << input.rank()) - 1;
    call.output() = remove_axes(reduction(input, axes), keeps_dims ? 0 : axes);
  });
}

KernelPtr make_lp_normalization(const Attributes& attributes) {
  const int64_t p = attributes.integer("p", 2);
  check(p == 1 || p == 2, "p must be 1 or 2; got ", p);
  const Reduction compute_norm = find_reduction(p == 1 ? "ReduceL1" : "ReduceL2");
  return make_function_kernel(
      Layout::strided, Layout::dense, [=, axis_attribute = attributes.integer("axis", -1)](Call& call) {
        const Tensor& x = call.input(0);
        const Tensor norm = compute_norm(x, 1u << normalize_axis(axis_attribute, x.rank()));
        call.output() = run_program({{{Kind::div}, 0, 1}, {{Kind::keep_if}, 2, 1}}, {&x, &norm});
      });
}

KernelPtr make_arg_extreme(const Attributes& attributes) {
  const bool is_max = attributes["op"].text() == "ArgMax", keeps_dims = attributes.integer("keepdims", 1);
  const bool selects_last = attributes.integer("select_last_index", 0);
  return make_function_kernel(
      Layout::dense, Layout::dense, [=, axis_attribute = attributes.integer("axis", 0)](Call& call) {
        constexpr int64_t kMaxShortRowLength = 16;
        Tensor input = call.input(0);
        const int axis = normalize_axis(axis_attribute, input.rank());
        AxisSplit shape(input.dims, axis);
        check(shape.length > 0 || shape.outer * shape.inner == 0, "axis ", axis, " must not be empty; got shape ",
              input.dims);
        check(shape.length <= std::numeric_limits<int32_t>::max(), "the size of axis ", axis,
              " must be below 2^31; got ", shape.length);
        Dims output_shape = input.dims;
        output_shape[axis] = 1;
        const Tensor result = Tensor::empty(DType::i64, output_shape);
        if (shape.inner == 1 && shape.length <= kMaxShortRowLength &&
            shape.outer >= kMaxShortRowLength) {  // vectorize over the rows instead
          input = to_dense(reshape_tensor(input, {shape.outer, shape.length}).transposed({1, 0}));
          shape = AxisSplit(input.dims, 0);
        }
        dispatch_numeric_type(input.dtype, [&](auto zero) {
          using T = decltype(zero);
          shape.for_each_column_tile(1, [&](int64_t outer_index, int64_t first, int64_t columns) {
            int64_t* output = result.data<int64_t>() + outer_index * shape.inner + first;
            const T* input_data = input.data<T>() + outer_index * shape.length * shape.inner + first;
            if constexpr (std::is_same_v<T, float>)
              if (shape.inner == 1 && !selects_last &&
                  (*output = find_extreme(input_data, shape.length, is_max ? Fold::max : Fold::min)) >= 0)
                return;
            const auto run = [&](auto is_better) {
              find_column_extremes(output, input_data, shape.length, shape.inner, columns, is_better);
            };
            if (is_max) return selects_last ? run(std::greater_equal<T>()) : run(std::greater<T>());
            selects_last ? run(std::less_equal<T>()) : run(std::less<T>());
          });
        });
        call.output() = remove_axes(result, keeps_dims ? 0 : 1u << axis);
      });
}

KernelPtr make_cumulative_sum(const Attributes& attributes) {
  const bool exclusive = attributes.integer("exclusive", 0), reverse = attributes.integer("reverse", 0);
  return make_function_kernel(Layout::dense, Layout::dense, [=](Call& call) {
    const Tensor& input = call.input(0);
    check(call.input(1).size() == 1, "axis must have 1 element; got shape ", call.input(1).dims);
    const AxisSplit shape(input.dims, normalize_axis(call.input(1).to_integers()[0], input.rank()));
    const Tensor result = call.output() = Tensor::empty(input.dtype, input.dims);
    if (result.size() == 0) return;
    dispatch_type<float, double, int64_t, int32_t>(input.dtype, [&](auto zero) {
      using T = decltype(zero);
      const int64_t inner = shape.inner, stride = reverse ? -inner : inner, input_shift = exclusive ? stride : 0;
      parallel_for(shape.outer, input.size(), [&](int64_t begin, int64_t end) {
        for (int64_t outer_index = begin; outer_index < end; ++outer_index) {
          const int64_t first = (outer_index * shape.length + (reverse ? shape.length - 1 : 0)) * inner;
          const T* input_data = input.data<T>() + first;
          T* output = result.data<T>() + first;
          if (inner == 1) {  // the sum stays in a register
            T sum = zero;
            for (int64_t row = 0, column = 0; row < shape.length; ++row, column += stride) {
              const T previous_sum = std::exchange(sum, sum + input_data[column]);
              output[column] = exclusive ? previous_sum : sum;
            }
            continue;
          }
          for (int64_t column = 0; column < inner; ++column) output[column] = exclusive ? zero : input_data[column];
          for (int64_t row = 1; row < shape.length; ++row)
            for (int64_t column = row * stride; column < row * stride + inner; ++column)
              output[column] = output[column - stride] + input_data[column - input_shift];
        }
      });
    });
  });
}

static const KernelFactory factories[] = {{"reduce", make_reduce},
                                          {"lp_normalization", make_lp_normalization},
                                          {"arg_extreme", make_arg_extreme},
                                          {"cumulative_sum", make_cumulative_sum}};

}  // namespace opweld
