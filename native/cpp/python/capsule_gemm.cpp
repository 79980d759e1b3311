#include "python/capsule_gemm.h"

#include "ops/tensor/elementwise.h"
#include "python/arrays.h"
#include "python/contract.h"
#include "runtime/request.h"

opweld_packed_matrix::opweld_packed_matrix(const opweld::Tensor& weights, const opweld::Tensor& bias,
                                           opweld::Lifetime lifetime)
    : PackedMatrix(opweld::make_f32_format(), get_shape({weights}), bias, lifetime) {
  pack({weights});
}

namespace opweld {
namespace {

simd::PostOp convert_post_op(const opweld_post_op& post_op, bool is_result_empty) {
  check_contract(post_op.kind, "called multiply with a null post-op kind; expected a name such as 'relu'");
  simd::PostOp result{};
  try {
    result.map = parse_map({{std::string(post_op.kind)}, {double(post_op.alpha)}, {double(post_op.beta)}});
  } catch (const Error&) {
    check_contract(false, "called multiply with the unknown post-op '", post_op.kind, "'");
  }
  if (!is_binary(result.map)) return result;
  check_contract(post_op.operand || is_result_empty, "called multiply with a null operand for the post-op '",
                 post_op.kind, "'");
  check_contract(post_op.column_stride == 0 || post_op.column_stride == 1, "called multiply with column_stride ",
                 post_op.column_stride, " for the post-op '", post_op.kind, "'; expected 0 or 1");
  result.operand = {post_op.operand, post_op.row_stride, post_op.column_stride == 0};
  return result;
}

py::capsule pack_matrix(const py::array& weights, const py::object& bias) {
  const Tensor weight_tensor = borrow_tensor(weights), bias_tensor = bias.is_none() ? Tensor() : borrow_tensor(bias);
  std::unique_ptr<opweld_packed_matrix> matrix;
  {
    const py::gil_scoped_release released;
    const Request request(1);
    matrix = std::make_unique<opweld_packed_matrix>(weight_tensor, bias_tensor, Lifetime::session);
  }
  return {matrix.release(), OPWELD_PACKED_MATRIX_CAPSULE_NAME,
          [](void* pointer) { delete static_cast<opweld_packed_matrix*>(pointer); }};
}

}  // namespace

void run_capsule_gemm(const opweld_packed_matrix* matrix, const opweld_gemm_args* args, bool is_whole_result) {
  check_contract(matrix && args, "called multiply with a null ", matrix ? "args" : "matrix");
  check_contract(args->rows >= 0, "called multiply with rows ", args->rows, "; expected 0 or more");
  check_contract(args->c_stride >= matrix->columns(), "called multiply with c_stride ", args->c_stride,
                 "; expected at least the matrix's ", matrix->columns(), " columns");
  check_contract(args->post_op_count >= 0 && (args->post_ops || !args->post_op_count), "called multiply with ",
                 args->post_ops ? "" : "null post_ops and ", "post_op_count ", args->post_op_count);
  const bool is_empty = args->rows == 0 || matrix->columns() == 0;
  std::vector<simd::PostOp> post_ops;
  for (int index = 0; index < args->post_op_count; ++index)
    post_ops.push_back(convert_post_op(args->post_ops[index], is_empty));
  if (is_empty) return;
  check_contract(args->c && (args->a || matrix->k() == 0), "called multiply with a null ", args->c ? "a" : "c");
  const Epilogue epilogue(post_ops.data(), post_ops.size());
  const MatmulArgs matmul{args->rows, args->a, args->a_stride, args->c, args->c_stride, epilogue};
  is_whole_result ? matrix->multiply_or_gemv(matmul) : matrix->multiply(matmul);
}

void bind_capsule_gemm(py::module_& module) { module.def("pack_matrix", pack_matrix); }

}  // namespace opweld
