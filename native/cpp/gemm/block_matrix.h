// The format for weights that are quantized in blocks along K. They are never dequantized as a whole.
#pragma once

#include "gemm/packed_matrix.h"
#include "ukernels/block_gemm.h"

namespace opweld {

class BlockMatrix {
 public:
  // A range of columns in the model's layout, which is transposed.
  struct Part {
    Tensor quantized_weights;  // uint8 [columns, bytes], padded to whole blocks
    Tensor scales, zeros;      // [columns, blocks]; either all parts have zero points, or none
  };
  struct Settings {
    int64_t k, bits, block_size;  // block_size is a multiple of 8
    bool allow_int8_rows;         // activations may be quantized to int8 per block
    int64_t groups;               // as in PackedMatrix::Shape
  };

  // `to_dense_f32` converts scales and zero points, which a cache hit does not read.
  BlockMatrix(std::vector<Part> parts, const Settings& settings, const Tensor& bias,
              Tensor (*to_dense_f32)(const Tensor&));

  const std::shared_ptr<PackedMatrix>& packed() const { return packed_; }

  void dequantize_column(int64_t column, float* target) const;

 private:
  simd::BlockLayout layout_;
  std::shared_ptr<PackedMatrix> packed_;
};

}  // namespace opweld
