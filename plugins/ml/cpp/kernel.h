#pragma once

#include "opweld_kernel.h"

namespace ml {

// The object in a kernel capsule. It forwards the C interface's `run` to run_request.
class Kernel : public opweld_kernel {
 public:
  Kernel() : opweld_kernel{} {
    abi_version = OPWELD_ABI_VERSION;
    state = this;
    run = [](const void* self, opweld_call* call) { return static_cast<const Kernel*>(self)->run_request(call); };
  }
  Kernel(const Kernel&) = delete;
  virtual ~Kernel() = default;

 private:
  virtual int run_request(opweld_call* call) const = 0;
};

}  // namespace ml
