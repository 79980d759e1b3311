#include "ops/attention/cache.h"

#include <cstring>

#include "runtime/copy.h"

namespace opweld {

int64_t read_capacity(const Tensor& length) {
  check(length.size() == 1, "a cache's length must have 1 element; got shape ", length.dims);
  return *length.data<int64_t>();
}

CacheUpdate::CacheUpdate(const Tensor& past, const Tensor& new_rows, const Tensor& past_lengths, const Tensor& length,
                         bool preserves_padding) {
  Dims shape = past.dims;
  check(past.rank() == 4 && new_rows.rank() == 4 && past.dtype == new_rows.dtype && shape[0] == new_rows.dims[0] &&
            shape[1] == new_rows.dims[1] && shape[3] == new_rows.dims[3],
        "the past cache and the new keys or values must have rank 4 and differ only in axis 2; got ", past.dtype,
        past.dims, " and ", new_rows.dtype, new_rows.dims);
  shape[2] = length ? std::max(shape[2], read_capacity(length)) : shape[2] + new_rows.dims[2];
  in_place_ = shape[2] == past.dims[2] && past.is_dense() && past.is_reusable();
  writes_zeros_ = !(in_place_ && preserves_padding);
  past_ = to_dense_rows(past);
  new_rows_ = to_dense_rows(new_rows);
  if (past_lengths) {
    check(past_lengths.size() == shape[0], "expected ", shape[0], " past lengths, one per sequence; got ",
          past_lengths.size());
    past_lengths_ = past_lengths.data<int64_t>();
  }
  for (int64_t sequence = 0; sequence < shape[0]; ++sequence) {
    const int64_t past_length = get_past_length(sequence);
    check(past_length >= 0 && past_length <= past.dims[2], "the past length of sequence ", sequence, " must be in [0, ",
          past.dims[2], "], the capacity of the past cache; got ", past_length);
    check(get_present_length(sequence) <= shape[2], "the total length of sequence ", sequence, " must be at most ",
          shape[2], ", the capacity of the present cache; got ", get_present_length(sequence));
  }
  // The present is usually a graph output, and a small pooled tensor would be copied again for the caller.
  present_ = in_place_ ? past : Tensor::empty(past.dtype, shape, Lifetime::caller);
}

void CacheUpdate::write_rows(int64_t sequence, int64_t head, Range rows) const {
  const int64_t element_size = get_element_size(present_.dtype), head_size = present_.dims[3];
  const int64_t row_bytes = head_size * element_size;
  for_each_segment(sequence, head, rows, [&](const Segment& segment) {
    if (!segment.target) return;
    const int64_t rows_per_copy = segment.stride == head_size ? segment.rows.size() : 1;
    for (int64_t index = 0; index < segment.rows.size(); index += rows_per_copy)
      std::memcpy(segment.target + index * row_bytes, segment.source + index * segment.stride * element_size,
                  rows_per_copy * row_bytes);
  });
  if (const int64_t first = std::max(rows.first, get_present_length(sequence)); writes_zeros_ && first < rows.last)
    std::memset(get_row(present_, sequence, head, first), 0, (rows.last - first) * row_bytes);
}

void CacheUpdate::write_all_rows() const {
  const Dims& shape = present_.dims;
  if (present_.size() == 0) return;
  parallel_for(shape.slice(0, 3).product(), (writes_zeros_ ? present_ : new_rows_).size(),
               [&](int64_t begin, int64_t end) {
                 for (int64_t head_index = begin / shape[2]; head_index * shape[2] < end; ++head_index) {
                   const int64_t start = head_index * shape[2];
                   write_rows(head_index / shape[1], head_index % shape[1],
                              {std::max<int64_t>(begin - start, 0), std::min(end - start, shape[2])});
                 }
               });
}

Tensor evict_rows(const Tensor& cache, const Tensor& shifts, int64_t capacity, const Tensor& retained_lengths) {
  const std::vector<int64_t> row_shifts = to_dense(shifts).to_integers();
  check(cache.rank() == 4 && shifts.size() == cache.dims[0] &&
            (!retained_lengths || retained_lengths.size() == shifts.size()),
        "expected a cache of rank 4, and one shift and length per sequence; got shapes ", cache.dims, ", ", shifts.dims,
        " and ", retained_lengths.dims);
  for (const int64_t shift : row_shifts)
    check(shift >= 0 && shift <= cache.dims[2], "each shift must be in [0, ", cache.dims[2], "]; got ", shift);
  Dims shape = cache.dims;
  shape[2] = capacity;
  if (shape == cache.dims && std::count(row_shifts.begin(), row_shifts.end(), 0) == shape[0]) return cache;
  const bool in_place = shape == cache.dims && cache.is_dense() && cache.is_reusable();
  const Tensor source = to_dense(cache),
               output = in_place ? cache : Tensor::empty(cache.dtype, shape, Lifetime::caller);
  const int64_t row_bytes = shape[3] * get_element_size(cache.dtype);
  parallel_tasks(output.size() ? shape[0] * shape[1] : 0, output.size(), [&](int64_t head_index, int) {
    const int64_t sequence = head_index / shape[1], shift = row_shifts[sequence];
    if (in_place && shift == 0) return;
    int64_t row_count = std::min(capacity, cache.dims[2] - shift);
    if (retained_lengths) row_count = std::clamp<int64_t>(retained_lengths.data<int64_t>()[sequence], 0, row_count);
    char* const target = output.bytes + head_index * capacity * row_bytes;
    if (row_count)
      std::memmove(target, source.bytes + (head_index * cache.dims[2] + shift) * row_bytes, row_count * row_bytes);
    std::memset(target + row_count * row_bytes, 0, (capacity - row_count) * row_bytes);
  });
  return output;
}

namespace {

// Inputs: past, new_rows, past_lengths and length, as for CacheUpdate.
KernelPtr make_update_cache(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::strided, [](Call& call) {
    const Tensor past_lengths = call.has(2) ? to_dense(call.input(2)) : Tensor();
    const CacheUpdate update(call.input(0), call.input(1), past_lengths, call.optional(3), false);
    update.write_all_rows();
    call.output() = update.present();
  });
}

// Inputs: a cache, the number of leading rows to evict per sequence, and the output's capacity. Pads with zeros.
KernelPtr make_shift_cache(const Attributes&) {
  return make_function_kernel(Layout::dense, Layout::dense, [](Call& call) {
    call.output() = evict_rows(call.input(0), call.input(1), read_capacity(call.input(2)));
  });
}

const KernelFactory factories[] = {{"update_cache", make_update_cache}, {"shift_cache", make_shift_cache}};

}  // namespace
}  // namespace opweld
