// A non-cryptographic checksum that runs at memory bandwidth. Every load computes it over the model's weights.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace opweld {

using Checksum = std::array<uint64_t, 4>;

// A bijection of `state` and of the word at `data`, so a change of one word always changes the checksum.
[[gnu::always_inline]] inline uint64_t update_checksum_lane(uint64_t state, const char* data) {
  constexpr uint64_t kWordMultiplier = 0xD6E8FEB86659FD93;
  constexpr uint64_t kStateMultiplier = 0x9E3779B97F4A7C15;
  uint64_t word;
  std::memcpy(&word, data, sizeof word);
  const uint64_t sum = state + word * kWordMultiplier;
  return (sum << 29 | sum >> 35) * kStateMultiplier;
}

inline Checksum compute_checksum(const char* data, size_t byte_count) {
  constexpr size_t kBlockBytes = sizeof(Checksum);
  const size_t tail_offset = byte_count - byte_count % kBlockBytes;
  char padded_tail[kBlockBytes] = {};
  std::copy(data + tail_offset, data + byte_count, padded_tail);
  uint64_t lane0 = byte_count;
  uint64_t lane1 = 1;
  uint64_t lane2 = 2;
  uint64_t lane3 = 3;
  for (size_t offset = 0; offset <= tail_offset; offset += kBlockBytes) {
    const char* block = offset < tail_offset ? data + offset : padded_tail;
    lane0 = update_checksum_lane(lane0, block);
    lane1 = update_checksum_lane(lane1, block + 8);
    lane2 = update_checksum_lane(lane2, block + 16);
    lane3 = update_checksum_lane(lane3, block + 24);
  }
  return {lane0, lane1, lane2, lane3};
}

}  // namespace opweld
