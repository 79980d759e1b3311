#include "ukernels/folds.h"

#include "ukernels/functions.h"

namespace opweld::simd {
namespace {

// Longer inputs use pairwise summation, which bounds the rounding error.
constexpr int64_t kMaxSequentialLength = 256;
// Up to this length, the rows of a block share one loop and one reduction across lanes.
constexpr int64_t kMaxShortRowLength = 32;

template <Fold kFold>
struct Reducer {
  static constexpr float kIdentity = kFold == Fold::max   ? -kInfinity
                                     : kFold == Fold::min ? kInfinity
                                                          : kFold == Fold::product;

  template <class T>
  static OPWELD_INLINE T map_term(T x) {
    if constexpr (kFold == Fold::magnitudes) return x < 0.0f ? -x : x;
    if constexpr (kFold == Fold::squares) return x * x;
    return x;
  }

  static OPWELD_INLINE Vec combine_terms(Vec a, Vec b) {
    if constexpr (kFold == Fold::max) return b != b ? b : max_vec(a, b);
    if constexpr (kFold == Fold::min) return b != b ? b : min_vec(a, b);
    return kFold == Fold::product ? a * b : a + b;
  }

  static OPWELD_INLINE Vec load_terms(const float* source, int lanes) {
    return fill_tail_lanes(map_term(load(source, lanes)), lanes, kIdentity);
  }

  // Reduces the elements from `offset` to `end`, of which load_vector(offset, lanes) returns the terms. Four
  // accumulators hide the latency of combine_terms.
  template <class Load>
  static Vec reduce_row(Load load_vector, int64_t offset, int64_t end) {
    if (end - offset > kMaxSequentialLength * 4 * kLanes) {
      const int64_t middle = offset + (end - offset) / 2 / kLanes * kLanes;
      return combine_terms(reduce_row(load_vector, offset, middle), reduce_row(load_vector, middle, end));
    }
    Vec accumulators[4] = {splat(kIdentity), splat(kIdentity), splat(kIdentity), splat(kIdentity)};
    for (; offset + 4 * kLanes <= end; offset += 4 * kLanes) {
      OPWELD_UNROLL
      for (int index = 0; index < 4; ++index)
        accumulators[index] = combine_terms(accumulators[index], load_vector(offset + index * kLanes, kLanes));
    }
    for_vectors(end - offset, [&](int64_t column, int lanes) {
      accumulators[0] = combine_terms(accumulators[0], load_vector(offset + column, lanes));
    });
    return combine_terms(combine_terms(accumulators[0], accumulators[1]),
                         combine_terms(accumulators[2], accumulators[3]));
  }

  // Combines adjacent lanes: `a` gives the low half of the result, and `b` the high half.
  static OPWELD_INLINE Vec reduce_pairs(Vec a, Vec b) {
    return combine_terms(shuffle(a, b, make_lane_indices() * 2), shuffle(a, b, make_lane_indices() * 2 + 1));
  }

  // Partially reduces kCount vectors, each to kLanes / kCount lanes.
  template <int kCount>
  static OPWELD_INLINE Vec reduce_vectors(const Vec* vectors) {
    if constexpr (kCount == 1)
      return *vectors;
    else
      return reduce_pairs(reduce_vectors<kCount / 2>(vectors), reduce_vectors<kCount / 2>(vectors + kCount / 2));
  }

  // Lane i is the result of row i. The order of operations is the same for each kCount, so that no result depends on
  // the partition.
  template <int kCount, class MakeLoad>
  static OPWELD_INLINE Vec reduce_short_rows(MakeLoad make_load, int64_t first_row, int64_t length) {
    Vec accumulators[kCount];
    OPWELD_UNROLL
    for (int row = 0; row < kCount; ++row) accumulators[row] = splat(kIdentity);
    for_vectors(length, [&](int64_t offset, int lanes) OPWELD_INLINED {
      OPWELD_UNROLL
      for (int row = 0; row < kCount; ++row)
        accumulators[row] = combine_terms(accumulators[row], make_load(first_row + row)(offset, lanes));
    });
    Vec terms = reduce_vectors<kCount>(accumulators);
    for (int width = kLanes / kCount; width > 1; width /= 2) terms = reduce_pairs(terms, terms);
    return terms;
  }

  // make_load(row) returns the `load_vector` of that row.
  template <class MakeLoad>
  [[gnu::flatten]] static void reduce_rows(float* target, int64_t count, int64_t length, MakeLoad make_load) {
    int64_t row = 0;
    if (length <= kMaxShortRowLength) {
      for (; row + kLanes <= count; row += kLanes)
        store(target + row, reduce_short_rows<kLanes>(make_load, row, length));
      for (; row < count; ++row) target[row] = reduce_short_rows<1>(make_load, row, length)[0];
    }
    for (; row < count; ++row)
      target[row] =
          reduce_lanes(reduce_row(make_load(row), 0, length), [](Vec a, Vec b) { return combine_terms(a, b); });
  }

  static void reduce_columns(float* target, const float* source, int64_t length, int64_t stride, int64_t count) {
    alignas(64) float sums[kMaxReducedColumns];
    if (length > kMaxSequentialLength) {
      reduce_columns(target, source, length / 2, stride, count);
      reduce_columns(sums, source + length / 2 * stride, length - length / 2, stride, count);
      return for_vectors(count, [&](int64_t offset, int lanes) {
        store(target + offset, combine_terms(load(target + offset, lanes), load(sums + offset, lanes)), lanes);
      });
    }
    for_vectors(count, [&](int64_t offset, int) { store(sums + offset, splat(kIdentity)); });
    for (; length >= 4; length -= 4, source += 4 * stride)
      for_vectors(count, [&](int64_t offset, int lanes) {
        const auto row = [=](int index) { return map_term(load(source + index * stride + offset, lanes)); };
        store(sums + offset, combine_terms(load(sums + offset), combine_terms(combine_terms(row(0), row(1)),
                                                                              combine_terms(row(2), row(3)))));
      });
    for (; length > 0; --length, source += stride)
      for_vectors(count, [&](int64_t offset, int lanes) {
        store(sums + offset, combine_terms(load(sums + offset), load_terms(source + offset, lanes)));
      });
    for_vectors(count, [&](int64_t offset, int lanes) { store(target + offset, load(sums + offset), lanes); });
  }
};

template <class Function>
void dispatch_reducer(Fold fold, Function function) {
  switch (fold) {
    case Fold::sum: return function(Reducer<Fold::sum>());
    case Fold::magnitudes: return function(Reducer<Fold::magnitudes>());
    case Fold::squares: return function(Reducer<Fold::squares>());
    case Fold::max: return function(Reducer<Fold::max>());
    case Fold::min: return function(Reducer<Fold::min>());
    case Fold::product: return function(Reducer<Fold::product>());
  }
}

}  // namespace

template <Isa>
void reduce_each_row(Fold fold, float* target, const float* source, int64_t rows, int64_t length) {
  dispatch_reducer(fold, [=](auto reducer) {
    reducer.reduce_rows(target, rows, length, [=](int64_t row) {
      return [data = source + row * length](int64_t offset, int lanes) {
        return decltype(reducer)::load_terms(data + offset, lanes);
      };
    });
  });
}

template <Isa>
void scale_rows_and_reduce_next(float* target, float* next_sums, const float* source, const float* scales, int64_t rows,
                                int64_t length) {
  using SumOfSquares = Reducer<Fold::squares>;
  SumOfSquares::reduce_rows(next_sums, rows, length, [=](int64_t row) {
    const float *input = source + row * length, *next_input = input + rows * length;
    float* const output = target + row * length;
    return [=, scale = splat(scales[row])](int64_t offset, int lanes) {
      const Vec terms = SumOfSquares::load_terms(next_input + offset, lanes);
      store(output + offset, load(input + offset, lanes) * scale, lanes);
      return terms;
    };
  });
}

template <Isa>
void reduce_each_column(Fold fold, float* target, const float* source, int64_t length, int64_t stride,
                        int64_t columns) {
  dispatch_reducer(fold, [=](auto reducer) { reducer.reduce_columns(target, source, length, stride, columns); });
}

template <Isa>
int64_t find_in_row(const float* source, int64_t length, float value) {
  constexpr int kBlock = 4 * kLanes;
  int64_t offset = 0;
  for (; offset + kBlock <= length; offset += kBlock) {
    Vec found{};
    OPWELD_UNROLL
    for (int part = 0; part < kBlock; part += kLanes)
      found = load(source + offset + part) == value ? splat(1.0f) : found;
    if (reduce_max_lanes(found) > 0) break;
  }
  while (offset < length && source[offset] != value) ++offset;
  return offset < length ? offset : -1;
}

template <Isa>
[[gnu::flatten]] void compute_column_softmax(float* target, const float* source, int64_t length, int64_t stride,
                                             int64_t columns, bool is_log) {
  alignas(64) float maxima[kMaxReducedColumns], other_sums[kMaxReducedColumns], max_counts[kMaxReducedColumns];
  Reducer<Fold::max>::reduce_columns(maxima, source, length, stride, columns);
  for_vectors(columns, [&](int64_t offset, int) {
    store(other_sums + offset, Vec{});
    store(max_counts + offset, Vec{});
  });
  // The maxima, whose weight is 1, are counted separately, so that log1p preserves a log-probability near 0.
  for (int64_t row = 0; row < length; ++row)
    for_vectors(columns, [&](int64_t offset, int lanes) {
      const Vec shifted = load(source + row * stride + offset, lanes) - load(maxima + offset, lanes),
                weight = exp_nonpositive(shifted);
      store(target + row * stride + offset, is_log ? shifted : weight, lanes);
      store(other_sums + offset, load(other_sums + offset) + (shifted == 0.0f ? Vec{} : weight));
      store(max_counts + offset, load(max_counts + offset) + (shifted == 0.0f ? splat(1.0f) : Vec{}));
    });
  for_vectors(columns, [&](int64_t offset, int) {
    const Vec rest = load(other_sums + offset) + (load(max_counts + offset) - 1.0f);
    store(maxima + offset, is_log ? log1p(rest) : 1.0f / (1.0f + rest));
  });
  for (int64_t row = 0; row < length; ++row, target += stride)
    for_vectors(columns, [&](int64_t offset, int lanes) {
      const Vec value = load(target + offset, lanes);
      store(target + offset, is_log ? value - load(maxima + offset) : value * load(maxima + offset), lanes);
    });
}

OPWELD_INSTANTIATE(reduce_each_row);
OPWELD_INSTANTIATE(scale_rows_and_reduce_next);
OPWELD_INSTANTIATE(reduce_each_column);
OPWELD_INSTANTIATE(find_in_row);
OPWELD_INSTANTIATE(compute_column_softmax);

}  // namespace opweld::simd
