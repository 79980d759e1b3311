#include "ops/matmul/matmul.h"

#include "gemm/batched_matmul.h"
#include "ops/matmul/post_ops.h"
#include "ops/tensor/reshape.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

Tensor with_rank(const Tensor& tensor, int rank) {
  return reshape_tensor(tensor, Dims::filled(rank - tensor.rank(), 1) + tensor.dims);
}

class Matmul : public Kernel {
 public:
  explicit Matmul(const Attributes& attributes)
      : perms_{attributes.dims("a_perm"), attributes.dims("b_perm"), attributes.dims("result_perm")},
        alpha_(attributes.real("alpha", 1)),
        broadcasts_(attributes.integer("broadcasts", 1)),
        post_ops_(attributes),
        backend_(attributes) {}

  Layout accepts(int input) const override { return input >= 2 && input < 5 ? Layout::dense : Layout::strided; }

  void run(Call& call) const override {
    Tensor result = multiply_operands(get_operand(call, 0), get_operand(call, 1));
    if (alpha_ != 1) result = run_program({{{simd::MapKind::linear, alpha_, 0}, 0, 0}}, {&result});
    if (!perms_[2].empty()) result = result.transposed(perms_[2]);
    if (call.has(4)) result = reshape_tensor(result, reshape_dims(result.dims, call.input(4).to_dims()));
    call.output() = post_ops_.apply(std::move(result), call);
  }

 private:
  Tensor get_operand(const Call& call, int index) const {
    Tensor tensor = call.input(index);
    if (call.has(2 + index))
      tensor = reshape_tensor(tensor, reshape_dims(tensor.dims, call.input(2 + index).to_dims()));
    return perms_[index].empty() ? tensor : tensor.transposed(perms_[index]);
  }

  Tensor multiply_operands(Tensor a, Tensor b) const {
    check(a.rank() > 0 && b.rank() > 0 && a.dim(-1) == b.dim(b.rank() > 1 ? -2 : 0), "cannot multiply the shapes ",
          a.dims, " and ", b.dims);
    const Dims rows = a.rank() > 1 ? Dims{a.dim(-2)} : Dims(), columns = b.rank() > 1 ? Dims{b.dim(-1)} : Dims();
    if (rows.empty()) a = with_rank(a, 2);
    if (columns.empty()) b = reshape_tensor(b, {b.dims[0], 1});
    const Dims a_batch = a.dims.slice(0, a.rank() - 2), b_batch = b.dims.slice(0, b.rank() - 2);
    check(broadcasts_ || b_batch.empty() || a_batch == b_batch,
          "broadcasts=0 requires equal batch dimensions; got the shapes ", a.dims, " and ", b.dims);
    const Dims batch = broadcasts_ ? broadcast_shapes(a_batch, b_batch) : a_batch, shape = batch + rows + columns;
    // Laid out so that the transposed result is dense.
    const bool in_order = perms_[2].empty() || rows.empty() || columns.empty();
    const Tensor result =
        Tensor::allocate_in_order(DType::f32, shape, in_order ? make_identity_order(shape.size()) : perms_[2]);
    if (b_batch.empty() && result.is_dense()) {
      const int64_t total_rows = a.dims.slice(0, a.rank() - 1).product();
      backend_.run(reshape_tensor(result, {total_rows, b.dims[1]}), reshape_tensor(a, {total_rows, b.dims[0]}), b);
    } else {
      const int rank = batch.size() + 2;
      b = broadcasts_ ? with_rank(b, rank) : b.broadcast_to(batch + Dims{b.dim(-2), b.dim(-1)});
      backend_.run(reshape_tensor(result, batch + Dims{a.dim(-2), b.dim(-1)}), with_rank(a, rank), b);
    }
    return result;
  }

  Dims perms_[3];
  float alpha_;
  bool broadcasts_;
  PostOps post_ops_;
  MatmulBackend backend_;
};

}  // namespace

MatmulBackend::MatmulBackend(const Attributes& attributes) {
  if (!attributes.integer("packs", 0)) onednn_ = onednn::make_multiply(attributes.integer("broadcasts", 1));
}

void MatmulBackend::run(const Tensor& result, const Tensor& a, const Tensor& b) const {
  check(a.dtype == DType::f32 && b.dtype == DType::f32, "expected float32 operands; got ", a.dtype, " and ", b.dtype);
  if (result.size() == 0) return;
  if (a.size() == 0) return copy_into(result, Tensor::zeros(DType::f32, {}));
  onednn_ ? onednn_(result, a, b) : multiply_batched(result, a, b);
}

KernelPtr make_matmul(const Attributes& attributes) { return std::make_shared<Matmul>(attributes); }

static const KernelFactory matmul("matmul", make_matmul);

}  // namespace opweld
