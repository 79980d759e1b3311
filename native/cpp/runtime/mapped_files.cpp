#include "runtime/mapped_files.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace opweld {
namespace {

// The handler may traverse the list at any time, so entries are reused and never freed. Writers hold the GIL.
struct Mapping {
  std::atomic<uintptr_t> start{0}, end{0};
  Mapping* next = nullptr;
};

std::atomic<Mapping*> mappings{nullptr};
struct sigaction previous_action;
const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);

void handle_bus_error(int, siginfo_t* info, void*) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  for (const Mapping* mapping = mappings; mapping && info->si_code > 0; mapping = mapping->next)
    if (const uintptr_t end = mapping->end, page = address / page_bytes * page_bytes;
        address < end && address >= mapping->start) {
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
      if (mmap(reinterpret_cast<void*>(page), end - page, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
    }
  // The address is in no guarded mapping. If the previous handler passes it back, the default action follows.
  sigaction(SIGBUS, &previous_action, nullptr);
  previous_action = {};
  if (info->si_code <= 0) raise(SIGBUS);
}

// Another library may have installed its own handler since the last load.
void install_handler() {
  struct sigaction action = {}, current_action = {};
  action.sa_sigaction = handle_bus_error;
  action.sa_flags = SA_SIGINFO;
  if (sigaction(SIGBUS, &action, &current_action) == 0 && current_action.sa_sigaction != handle_bus_error)
    previous_action = current_action;
}

}  // namespace

void* guard_mapping(const void* start, size_t bytes) {
  install_handler();
  Mapping* mapping = mappings;
  while (mapping && mapping->end) mapping = mapping->next;
  if (!mapping) {
    mapping = new Mapping;
    mapping->next = mappings;
    mappings = mapping;
  }
  mapping->start = reinterpret_cast<uintptr_t>(start);
  mapping->end = mapping->start + bytes;
  return mapping;
}

void release_mapping(void* handle) { static_cast<Mapping*>(handle)->end = 0; }

}  // namespace opweld
