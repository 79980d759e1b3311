// The element-wise operators that follow a matmul or a convolution, in order.
#pragma once

#include "gemm/epilogue.h"
#include "ops/tensor/elementwise.h"

namespace opweld {

// Post-ops whose operands are viewed as matrices, for a kernel that applies them tile by tile.
struct BoundPostOps {
  std::vector<simd::PostOp> items;
  std::vector<Tensor> operands;

  simd::PostOpList list() const { return {items.data(), static_cast<int>(items.size())}; }
};

class PostOps {
 public:
  // post_ops: a list of (name, alpha, beta). The operands of the binary ones are the call's last inputs.
  // An item (name, alpha, beta, x, y) selects its arguments: 0 is the kernel's result, n is the result of the n-th
  // post-op, and -1 is the next operand.
  explicit PostOps(const Attributes& attributes, const std::string& name = "post_ops");

  bool empty() const { return items_.empty(); }

  // Runs as a separate pass, in place if `result` has no other reference.
  Tensor apply(Tensor result, const Call& call) const;

  // For a result of this shape, as a matrix whose columns are the last axis. `order` permutes the axes first.
  BoundPostOps bind(const Dims& shape, const Call& call, const Dims& order = {}) const;

  // Whether the first post-op is an Add whose operand's memory a channels-last result can reuse.
  bool can_overwrite_addend(const Dims& shape, const Call& call) const;

 private:
  size_t get_first_operand_index(const Call& call) const;

  std::vector<Instruction> program_;  // with the arguments as in the attribute
  std::vector<simd::PostOp> items_;   // the same with slots, and with unbound operands
};

// For a channels-last image, whose pixels are the rows. It retains its operands: the call's inputs after the first.
class ImageEpilogue : public Epilogue {
 public:
  ImageEpilogue(const PostOps& post_ops, const Dims& shape, const Call& call);
  ImageEpilogue(ImageEpilogue&&) = default;

 private:
  BoundPostOps bound_;
  std::vector<int64_t> strides_;
};

}  // namespace opweld
