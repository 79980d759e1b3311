// Matmuls with block-quantized weights, and gathers from them. opweld_native.block_quant describes the attributes.
#include <numeric>

#include "gemm/block_matrix.h"
#include "ops/matmul/fc.h"
#include "ops/tensor/gather.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

// Dequantizes the columns whose indices are its input, or all columns. Other recipes refer to it to share its weights.
class BlockTable : public Kernel {
 public:
  explicit BlockTable(BlockMatrix matrix) : matrix(std::move(matrix)) {}

  void run(Call& call) const override {
    const int64_t k = matrix.packed()->k(), columns = matrix.packed()->columns();
    std::vector<int64_t> indices = call.has(0) ? call.input(0).to_integers() : std::vector<int64_t>(columns);
    if (!call.has(0)) std::iota(indices.begin(), indices.end(), 0);
    const Tensor result = Tensor::empty(DType::f32, (call.has(0) ? call.input(0).dims : Dims{columns}) + Dims{k});
    parallel_for(indices.size(), result.size() * 4, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        matrix.dequantize_column(normalize_index(indices[row], columns), result.data<float>() + row * k);
    });
    call.output() = call.has(0) ? result : result.transposed({1, 0});
  }

  const BlockMatrix matrix;
};

Tensor to_dense_f32(const Tensor& tensor) { return to_dense(cast(copy_to_dense(tensor), DType::f32)); }

KernelPtr make_block_table(const Attributes& attributes) {
  std::vector<BlockMatrix::Part> parts;
  for (const Attribute& part : attributes["parts"].list()) {
    const Attribute::List& items = part.list();
    parts.push_back(
        {to_dense_rows(items.at(0).tensor()), items.at(1).tensor(), items.size() > 2 ? items[2].tensor() : Tensor()});
  }
  const BlockMatrix::Settings settings{attributes["depth"].integer(), attributes["bits"].integer(),
                                       attributes["block_size"].integer(), attributes["int8_rows"].integer() != 0,
                                       attributes["groups"].integer()};
  return std::make_shared<BlockTable>(BlockMatrix(parts, settings, attributes.copy_tensor("bias"), to_dense_f32));
}

KernelPtr make_block_fc(const Attributes& attributes) {
  const auto* table = dynamic_cast<const BlockTable*>(attributes["table"].kernel().get());
  check(table, "expected 'table' to be a block_table kernel; got a kernel of another family");
  const Dims widths = attributes["widths"].dims();
  return make_fc(table->matrix.packed(), {widths.begin(), widths.end()}, attributes);
}

const KernelFactory families[] = {{"block_table", make_block_table}, {"block_fc", make_block_fc}};

}  // namespace
}  // namespace opweld
