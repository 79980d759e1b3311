// Appends to a KV cache of shape [batch, heads, tokens, head_size].
#pragma once

#include "runtime/kernel.h"
#include "runtime/range.h"

namespace opweld {

// Builds the present cache: for each sequence, its past rows, then the new rows, then zero padding.
// The update is in place if the past has enough capacity and no other tensor shares its memory.
class CacheUpdate {
 public:
  // `past_lengths` has one element per sequence, and defaults to the past's capacity. The present's capacity is the
  // maximum of the scalar `length` and the past's capacity; without `length`, it grows by the number of new rows.
  // With `preserves_padding`, an in-place update does not zero the padding, so consumers must ignore those rows.
  CacheUpdate(const Tensor& past, const Tensor& new_rows, const Tensor& past_lengths, const Tensor& length,
              bool preserves_padding);

  const Tensor& present() const { return present_; }
  // The number of rows before the padding.
  int64_t get_present_length(int64_t sequence) const { return get_past_length(sequence) + new_rows_.dims[2]; }

  // Rows of one head with a uniform source stride. `target` is null if they are already in the present.
  struct Segment {
    Range rows;
    const char* source;
    int64_t stride;  // in elements
    char* target;
  };
  // Calls visit(segment) for the past rows within `rows`, and then for the new rows.
  template <class Visit>
  void for_each_segment(int64_t sequence, int64_t head, Range rows, Visit visit) const {
    const int64_t past_length = get_past_length(sequence), last = std::min(rows.last, get_present_length(sequence));
    if (rows.first < std::min(last, past_length))
      visit(Segment{{rows.first, std::min(last, past_length)},
                    get_row(past_, sequence, head, rows.first),
                    past_.strides[2],
                    in_place_ ? nullptr : get_row(present_, sequence, head, rows.first)});
    if (const int64_t first = std::max(rows.first, past_length); first < last)
      visit(Segment{{first, last},
                    get_row(new_rows_, sequence, head, first - past_length),
                    new_rows_.strides[2],
                    get_row(present_, sequence, head, first)});
  }

  void write_rows(int64_t sequence, int64_t head, Range rows) const;
  void write_all_rows() const;

 private:
  int64_t get_past_length(int64_t sequence) const { return past_lengths_ ? past_lengths_[sequence] : past_.dims[2]; }
  static char* get_row(const Tensor& tensor, int64_t sequence, int64_t head, int64_t index) {
    const Dims& strides = tensor.strides;
    return tensor.bytes +
           (sequence * strides[0] + head * strides[1] + index * strides[2]) * get_element_size(tensor.dtype);
  }

  Tensor past_, new_rows_, present_;
  const int64_t* past_lengths_ = nullptr;
  bool in_place_, writes_zeros_;
};

// Reads an int64 tensor of one element.
int64_t read_capacity(const Tensor& length);

// Drops the first `shifts` rows of each sequence, and pads with zeros to `capacity` rows. Works in place if possible.
// `retained_lengths`, if given, limits the rows that each sequence retains.
Tensor evict_rows(const Tensor& cache, const Tensor& shifts, int64_t capacity, const Tensor& retained_lengths = {});

}  // namespace opweld
