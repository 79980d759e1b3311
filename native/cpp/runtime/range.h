#pragma once

#include <cstdint>

namespace opweld {

struct Range {
  int64_t first, last;

  int64_t size() const { return last - first; }
  // One of `count` nearly equal parts.
  Range part(int64_t index, int64_t count) const {
    return {first + size() * index / count, first + size() * (index + 1) / count};
  }
};

}  // namespace opweld
