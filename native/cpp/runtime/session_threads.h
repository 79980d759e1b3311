#pragma once

#include "runtime/partitioner.h"
#include "runtime/request.h"

namespace opweld {

// Like choose_thread_count(work), but independent of concurrent requests. For partitions that affect rounding.
inline int choose_session_thread_count(int64_t work) {
  const Request* const request = Request::get_current();
  return choose_thread_count(work, request ? request->session_thread_count() : 1);
}

}  // namespace opweld
