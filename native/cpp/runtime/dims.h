// Shapes and strides, stored inline so that a step allocates nothing for them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "runtime/error.h"

namespace opweld {

class Dims {
 public:
  static constexpr int kMaxRank = 12;

  Dims() = default;
  Dims(std::initializer_list<int64_t> items) : Dims(items.begin(), items.end()) {}
  template <class Iterator>
  Dims(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }
  static Dims filled(int count, int64_t value);

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t& operator[](int index) { return items_[index]; }
  int64_t operator[](int index) const { return items_[index]; }
  int64_t back() const { return items_[size_ - 1]; }
  int64_t* begin() { return items_; }
  int64_t* end() { return items_ + size_; }
  const int64_t* begin() const { return items_; }
  const int64_t* end() const { return items_ + size_; }

  void push_back(int64_t item) {
    check(size_ < kMaxRank, "a tensor has more than ", kMaxRank, " dimensions");
    items_[size_++] = item;
  }
  Dims slice(int first, int last) const { return Dims(begin() + first, begin() + last); }
  Dims operator+(const Dims& tail) const;
  Dims permuted(const Dims& order) const;
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }
  bool operator!=(const Dims& other) const { return !(*this == other); }

  // Fails on a negative size and on overflow.
  int64_t product() const;

 private:
  int size_ = 0;
  int64_t items_[kMaxRank] = {};
};

std::ostream& operator<<(std::ostream& stream, const Dims& dims);

Dims broadcast_shapes(const Dims& a, const Dims& b);
Dims compute_dense_strides(const Dims& dims);
Dims make_identity_order(int rank);

// Counts a negative axis from the end, and fails on one that is out of range.
int normalize_axis(int64_t axis, int rank);

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace opweld
