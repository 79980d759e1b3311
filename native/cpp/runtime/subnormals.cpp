#include "runtime/subnormals.h"

#include "runtime/kernel.h"

namespace opweld {
namespace {

#if defined(__x86_64__)
constexpr unsigned long kFlushBits = 0x8040;  // FTZ and DAZ in MXCSR

unsigned long read_control_register() { return __builtin_ia32_stmxcsr(); }
void write_control_register(unsigned long value) { __builtin_ia32_ldmxcsr(value); }
#elif defined(__aarch64__)
constexpr unsigned long kFlushBits = 1 << 24;  // FZ in FPCR

unsigned long read_control_register() {
  unsigned long value;
  asm volatile("mrs %0, fpcr" : "=r"(value));
  return value;
}
void write_control_register(unsigned long value) { asm volatile("msr fpcr, %0" : : "r"(value)); }
#else
constexpr unsigned long kFlushBits = 0;

unsigned long read_control_register() { return 0; }
void write_control_register(unsigned long) {}
#endif

// Returns the previous bits. A write stalls the pipeline, so it is skipped if nothing changes.
unsigned long exchange_flush_bits(unsigned long bits) {
  const unsigned long value = read_control_register(), previous_bits = value & kFlushBits;
  if (previous_bits != bits) write_control_register((value & ~kFlushBits) | bits);
  return previous_bits;
}

// Runs another kernel in the flushing mode, which parallel loops and oneDNN's threads inherit.
class FlushingKernel : public Kernel {
 public:
  explicit FlushingKernel(KernelPtr kernel) : kernel_(std::move(kernel)) {}

  void run(Call& call) const override {
    const SubnormalMode mode(true);
    kernel_->run(call);
  }
  Layout accepts(int input) const override { return kernel_->accepts(input); }
  bool accepts_objects() const override { return kernel_->accepts_objects(); }
  std::string variant() const override { return kernel_->variant(); }
  const WeightPrefetcher* get_weight_prefetcher() const override { return kernel_->get_weight_prefetcher(); }
  BatchingTraits get_batching_traits() const override { return kernel_->get_batching_traits(); }

 private:
  KernelPtr kernel_;
};

KernelPtr make_flushing_kernel(const Attributes& attributes) {
  return std::make_shared<FlushingKernel>(attributes["kernel"].kernel());
}

const KernelFactory factory("flush_subnormals", make_flushing_kernel);

}  // namespace

bool is_flushing_subnormals() { return read_control_register() & kFlushBits; }

void set_flushing_subnormals(bool is_flushing) { exchange_flush_bits(is_flushing ? kFlushBits : 0); }

SubnormalMode::SubnormalMode(bool is_flushing) : previous_bits_(exchange_flush_bits(is_flushing ? kFlushBits : 0)) {}

SubnormalMode::~SubnormalMode() { exchange_flush_bits(previous_bits_); }

}  // namespace opweld
