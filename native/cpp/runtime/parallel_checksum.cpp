#include "runtime/parallel_checksum.h"

#include <vector>

#include "runtime/dims.h"
#include "runtime/parallel.h"

namespace opweld {

Checksum compute_parallel_checksum(const char* data, size_t byte_count) {
  constexpr size_t kChunkBytes = 2 << 20;  // the span of one page table, whose lock the page faults take
  if (byte_count <= kChunkBytes) return compute_checksum(data, byte_count);
  std::vector<Checksum> checksums(divide_up(byte_count, kChunkBytes));
  parallel_tasks(checksums.size(), byte_count, [&](int64_t chunk, int) {
    const size_t offset = chunk * kChunkBytes;
    checksums[chunk] = compute_checksum(data + offset, std::min(kChunkBytes, byte_count - offset));
  });
  return compute_checksum(reinterpret_cast<const char*>(checksums.data()), checksums.size() * sizeof(Checksum));
}

}  // namespace opweld
