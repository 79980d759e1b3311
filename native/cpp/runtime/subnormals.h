// The floating-point mode that makes subnormal operands and results zero. Intel CPUs otherwise handle them in
// microcode, up to 120 times more slowly.
#pragma once

namespace opweld {

bool is_flushing_subnormals();
void set_flushing_subnormals(bool is_flushing);

// Sets the mode of the calling thread, and restores it afterwards.
class SubnormalMode {
 public:
  explicit SubnormalMode(bool is_flushing);
  ~SubnormalMode();
  SubnormalMode(const SubnormalMode&) = delete;

 private:
  unsigned long previous_bits_;
};

}  // namespace opweld
