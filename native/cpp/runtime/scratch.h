#pragma once

#include <cstdint>
#include <memory>

namespace opweld {

// Scoped scratch memory from a thread-local arena. Reusing its addresses keeps them in this core's cache, whereas
// pool memory has often been written last by another core.
class Scratch {
 public:
  explicit Scratch(int64_t floats);
  ~Scratch();
  Scratch(const Scratch&) = delete;

  float* data() const { return data_; }

 private:
  float* data_;
  int64_t arena_floats_ = 0;
  std::shared_ptr<void> pooled_;  // used if the request exceeds the arena's capacity
};

}  // namespace opweld
