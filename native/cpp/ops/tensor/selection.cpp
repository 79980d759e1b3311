#include "ops/tensor/selection.h"

#include <cstring>
#include <limits>
#include <unordered_map>

#include "ops/tensor/gather.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "runtime/widest.h"

namespace opweld {
namespace {

// An integer with the same order as `value`. NaN is the maximum.
template <class T>
auto to_sort_key(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    using Key = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    constexpr Key kMaxKey = std::numeric_limits<Key>::max();
    Key bits;
    std::memcpy(&bits, &value, sizeof bits);
    const Key key = bits < 0 ? -(bits & kMaxKey) : bits;
    return value != value ? kMaxKey : key;
  }
}

struct Candidate {
  int64_t key, index;
  bool operator<(const Candidate& other) const { return key != other.key ? key < other.key : index < other.index; }
};

// Writes the top `count` elements to `best`, sorted. A vectorized test skips the blocks that do not pass the threshold.
template <bool kLargest, class T>
void select_best(std::vector<Candidate>& best, const T* row, int64_t length, int64_t count) {
  constexpr int64_t kBlockSize = 32;
  const auto add_candidate = [&](int64_t position) {
    best.push_back({kLargest ? ~to_sort_key(row[position]) : to_sort_key(row[position]), position});
  };
  const auto prune_candidates = [&] {
    std::nth_element(best.begin(), best.begin() + count - 1, best.end());
    best.resize(count);
    return row[best.back().index];
  };
  best.clear();
  int64_t position = 0;
  while (position < count) add_candidate(position++);
  T threshold = prune_candidates();
  const auto may_pass = [&threshold](T item) { return kLargest ? !(item <= threshold) : !(item >= threshold); };
  for (; position < length; position += kBlockSize) {
    const int64_t block_size = std::min(kBlockSize, length - position);
    int passing_count = block_size < kBlockSize;
    if (!passing_count)
      for (int64_t lane = 0; lane < kBlockSize; ++lane) passing_count += may_pass(row[position + lane]);
    for (int64_t lane = 0; passing_count && lane < block_size; ++lane)
      if (may_pass(row[position + lane])) add_candidate(position + lane);
    if (static_cast<int64_t>(best.size()) >= 2 * count) threshold = prune_candidates();
  }
  prune_candidates();
  std::sort(best.begin(), best.end());
}

constexpr int64_t kTileColumns = 64, kMaxInsertionCount = 32;

// Writes the top `count` of `length` rows for up to kTileColumns columns. All three arrays have the row stride
// `stride`. A branch-free insertion sort, which is vectorized over the columns.
template <class T>
void select_in_columns(T* values, int64_t* indices, const T* input, int64_t length, int64_t stride, int64_t columns,
                       int64_t count, bool is_largest) {
  using Key = decltype(to_sort_key(T{}));
  // Rank 0 is a sentinel that no key exceeds.
  Key best_keys[kMaxInsertionCount + 1][kTileColumns], best_rows[kMaxInsertionCount + 1][kTileColumns],
      keys[kTileColumns] = {};
  std::fill_n(best_keys[0], kTileColumns, std::numeric_limits<Key>::max());
  std::fill_n(best_rows[0], kTileColumns, 0);
  const Key inversion = is_largest ? 0 : -1;
  for (Key row = 0; row < length; ++row) {
    for (int64_t column = 0; column < columns; ++column)
      keys[column] = to_sort_key(input[row * stride + column]) ^ inversion;
    if (row < count) {
      std::copy_n(keys, kTileColumns, best_keys[row + 1]);
      std::fill_n(best_rows[row + 1], kTileColumns, row);
    }
    for (int64_t rank = std::min<int64_t>(row + 1, count); rank > 0; --rank)
      for (int64_t column = 0; column < kTileColumns; ++column) {
        const Key key = keys[column], current = best_keys[rank][column], previous = best_keys[rank - 1][column];
        const Key current_row = best_rows[rank][column], previous_row = best_rows[rank - 1][column];
        const Key insert_mask = -Key{key > current}, shift_mask = -Key{key > previous};
        best_keys[rank][column] = std::min(previous, std::max(key, current));
        best_rows[rank][column] =
            (previous_row & shift_mask) | (((row & insert_mask) | (current_row & ~insert_mask)) & ~shift_mask);
      }
  }
  for (int64_t rank = 0; rank < count; ++rank)
    for (int64_t column = 0; column < columns; ++column) {
      indices[rank * stride + column] = best_rows[rank + 1][column];
      values[rank * stride + column] = input[best_rows[rank + 1][column] * stride + column];
    }
}

// TopK along the first axis of a dense, non-empty `source`.
template <class T>
void select_along_first_axis(const Tensor& values, const Tensor& indices, const Tensor& source, bool is_largest) {
  const int64_t length = source.dims[0], count = values.dims[0], stride = source.size() / length;
  parallel_for(divide_up(stride, kTileColumns), source.size() * (count + 1) / 2, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kTileColumns; first < end * kTileColumns; first += kTileColumns)
      with_widest_vectors([=, output = values.data<T>() + first, rows = indices.data<int64_t>() + first,
                           input = source.data<T>() + first] {
        select_in_columns(output, rows, input, length, stride, std::min(kTileColumns, stride - first), count,
                          is_largest);
      });
  });
}

// TopK along the last axis of a dense, non-empty `source`.
template <class T>
void select_along_last_axis(const Tensor& values, const Tensor& indices, const Tensor& source, bool is_largest) {
  const int64_t length = source.dims.back(), count = values.dims.back();
  parallel_for(values.size() / count, source.size() + values.size() * 32, [&](int64_t begin, int64_t end) {
    std::vector<Candidate> best;
    for (int64_t row = begin; row < end; ++row) {
      const T* input = source.data<T>() + row * length;
      (is_largest ? select_best<true, T> : select_best<false, T>)(best, input, length, count);
      T* value = values.data<T>() + row * count;
      int64_t* index = indices.data<int64_t>() + row * count;
      for (const Candidate& item : best) *value++ = input[*index++ = item.index];
    }
  });
}

// Returns the row-major indices of the non-zero elements.
Tensor find_nonzero_indices(const Tensor& tensor) {
  const Tensor mask = to_dense(cast(tensor, DType::boolean));
  const auto* mask_data = reinterpret_cast<const uint8_t*>(mask.bytes);
  const int64_t size = mask.size(), count = size - std::count(mask_data, mask_data + size, 0);
  const Tensor flat_indices = Tensor::empty(DType::i64, {count});
  int64_t* output = flat_indices.data<int64_t>();
  for (int64_t position = 0, found = 0; found < count; ++position) {
    output[found] = position;  // no branch to mispredict
    found += mask_data[position] != 0;
  }
  return flat_indices;
}

}  // namespace

KernelPtr make_top_k(const Attributes& attributes) {
  const bool is_largest = attributes.integer("largest", 1);
  return make_function_kernel(
      Layout::strided, Layout::dense, [=, axis_attribute = attributes.integer("axis", -1)](Call& call) {
        constexpr int64_t kMaxInsertionLength = 512;  // on longer rows, select_best skips most blocks
        const Tensor& input = call.input(0);
        const int rank = input.rank(), axis = normalize_axis(axis_attribute, rank);
        check(call.input(1).size() == 1, "k must have 1 element; got shape ", call.input(1).dims);
        const int64_t length = input.dims[axis], count = call.input(1).to_integers()[0];
        check(count >= 0 && count <= length, "k must be in [0, ", length, "]; got ", count);
        const bool uses_columns =
            count <= kMaxInsertionCount && length <= kMaxInsertionLength && input.size() >= length * kTileColumns / 2;
        // Moves `axis` to the first or last position, and preserves the order of the others.
        Dims order = make_identity_order(rank), inverse = order;
        std::stable_partition(order.begin(), order.end(),
                              [&](int64_t other) { return (other == axis) == uses_columns; });
        for (int position = 0; position < rank; ++position) inverse[order[position]] = position;
        const Tensor source = to_dense(input.transposed(order));
        Dims shape = source.dims;
        shape[inverse[axis]] = count;
        const Tensor values = Tensor::empty(source.dtype, shape), indices = Tensor::empty(DType::i64, shape);
        dispatch_type<float, double, int64_t, int32_t>(source.dtype, [&](auto zero) {
          using T = decltype(zero);
          if (values.size() > 0)
            (uses_columns ? select_along_first_axis<T> : select_along_last_axis<T>)(values, indices, source,
                                                                                    is_largest);
        });
        call.outputs = {values.transposed(inverse), indices.transposed(inverse)};
      });
}

KernelPtr make_non_zero(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::dense, [](Call& call) {
    const Dims dims = call.input(0).dims;
    const Tensor flat_indices = find_nonzero_indices(call.input(0));
    const int64_t count = flat_indices.size();
    call.output() = Tensor::empty(DType::i64, {dims.size(), count});
    if (dims.empty()) return;
    int64_t* output = call.output().data<int64_t>();
    const int last = dims.size() - 1;
    parallel_for(count, count * dims.size() * 2, [&](int64_t begin, int64_t end) {
      const int64_t* flat_index = flat_indices.data<int64_t>();
      Dims coordinates = dims;
      for (int64_t position = begin, row_start = -dims[last]; position < end; ++position) {
        if (flat_index[position] - row_start >= dims[last]) {  // divisions are slow, so only for a new row
          int64_t row = flat_index[position] / dims[last];
          row_start = row * dims[last];
          for (int axis = last - 1; axis >= 0; row /= dims[axis--]) coordinates[axis] = row % dims[axis];
        }
        for (int axis = 0; axis < last; ++axis) output[axis * count + position] = coordinates[axis];
        output[last * count + position] = flat_index[position] - row_start;
      }
    });
  });
}

KernelPtr make_compress(const Attributes& attributes) {
  const bool is_flattened = !attributes.has("axis");
  return make_function_kernel(
      Layout::strided, Layout::strided, [=, axis_attribute = attributes.integer("axis", 0)](Call& call) {
        const Tensor data = is_flattened ? reshape_tensor(call.input(0), {call.input(0).size()}) : call.input(0);
        check(call.input(1).rank() == 1, "condition must have rank 1; got shape ", call.input(1).dims);
        const Tensor flat_indices = find_nonzero_indices(call.input(1));
        call.output() = gather_slices(data, normalize_axis(axis_attribute, data.rank()), flat_indices.to_integers(),
                                      flat_indices.dims);
      });
}

// Treats the input as flat.
static KernelPtr make_unique(const Attributes& attributes) {
  return make_function_kernel(
      Layout::dense, Layout::dense, [is_sorted = attributes["sorted"].integer() != 0](Call& call) {
        const Tensor x = reshape_tensor(call.input(0), {call.input(0).size()}),
                     inverse = Tensor::empty(DType::i64, x.dims);
        int64_t* const inverse_data = inverse.data<int64_t>();
        struct UniqueValue {
          int64_t key, first, count;
        };
        std::vector<UniqueValue> found;
        std::unordered_map<int64_t, int64_t> id_by_key;
        dispatch_numeric_type(x.dtype, [&](auto zero) {
          const auto* const items = x.data<decltype(zero)>();
          for (int64_t position = 0; position < x.dims[0]; ++position) {
            const auto [entry, is_new] = id_by_key.try_emplace(to_sort_key(items[position]), found.size());
            if (is_new) found.push_back({entry->first, position, 0});
            ++found[inverse_data[position] = entry->second].count;
          }
        });
        if (is_sorted)
          std::sort(found.begin(), found.end(),
                    [](const UniqueValue& a, const UniqueValue& b) { return a.key < b.key; });
        const Dims shape{int64_t(found.size())};
        const Tensor first_indices = Tensor::empty(DType::i64, shape), counts = Tensor::empty(DType::i64, shape);
        std::vector<int64_t> sorted_ids(found.size());
        for (size_t flat_index = 0; flat_index < found.size(); ++flat_index) {
          first_indices.data<int64_t>()[flat_index] = found[flat_index].first;
          counts.data<int64_t>()[flat_index] = found[flat_index].count;
          sorted_ids[inverse_data[found[flat_index].first]] = flat_index;
        }
        std::transform(inverse_data, inverse_data + x.dims[0], inverse_data,
                       [&](int64_t id) { return sorted_ids[id]; });
        const Tensor results[] = {gather_slices(x, 0, first_indices.to_integers(), shape), first_indices, inverse,
                                  counts};
        std::copy_n(results, std::min(call.outputs.size(), std::size(results)), call.outputs.begin());
      });
}

static const KernelFactory factories[] = {
    {"top_k", make_top_k}, {"unique", make_unique}, {"non_zero", make_non_zero}, {"compress", make_compress}};

}  // namespace opweld
