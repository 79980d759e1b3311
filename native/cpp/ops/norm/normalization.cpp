#include "ops/norm/normalization.h"

#include "ops/norm/channel_norm.h"
#include "ops/tensor/gather.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "ukernels/map.h"
#include "ukernels/rows.h"

namespace opweld {
namespace {

// A tensor broadcast to `shape`, as a matrix whose rows start at `axis`.
struct RowSource {
  Tensor matrix;
  const float* data = nullptr;

  RowSource(const Tensor& tensor, const Dims& shape, int axis) {
    if (!tensor) return;
    const Dims matrix_shape{shape.slice(0, axis).product(), shape.slice(axis, shape.size()).product()};
    matrix = to_dense_rows(reshape_tensor(tensor.broadcast_to(shape), matrix_shape));
    data = matrix.data<float>();
  }
  const float* get_row(int64_t index) const { return data ? data + index * matrix.strides[0] : nullptr; }
};

void add_rows(float* target, const float* a, const float* b, int64_t row_size) {
  OPWELD_SIMD(map_tile)({simd::MapKind::add, 0, 0}, target, 0, {a, 0, false}, {b, 0, false}, 1, row_size);
}

struct Normalizer {
  float epsilon;
  bool subtracts_mean;

  explicit Normalizer(const Attributes& attributes)
      : epsilon(attributes.real("epsilon", 1e-5f)), subtracts_mean(attributes.integer("centers", 1)) {}

  // source(row, scratch, row_size) returns the row to normalize, which it may compute in `scratch`.
  template <class Source>
  void normalize_rows(const Tensor& output, int axis, const Tensor& scale, const Tensor& bias,
                      const Source& source) const {
    if (output.size() == 0) return;
    const RowSource scales(scale, output.dims, axis), biases(bias, output.dims, axis);
    const int64_t row_size = scales.matrix.dims[1];
    parallel_for(output.size() / row_size, output.size() * 2, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        float* target = output.data<float>() + row * row_size;
        const simd::Normalization normalization{row_size, epsilon, subtracts_mean, scales.get_row(row),
                                                biases.get_row(row)};
        OPWELD_SIMD(normalize_row)(normalization, target, source(row, target, row_size));
      }
    });
  }
};

}  // namespace

KernelPtr make_normalization(const Attributes& attributes) {
  const Normalizer normalizer(attributes);
  return make_function_kernel(
      Layout::strided, Layout::strided, [normalizer, axis_attribute = attributes.integer("axis", -1)](Call& call) {
        const Tensor &x = call.input(0), &addend = call.optional(3);
        const Dims shape = broadcast_shapes(x.dims, addend.dims);
        const int axis = normalize_axis(axis_attribute, shape.size());
        // A decomposed InstanceNorm between convolutions retains their channels-last layout.
        if (axis == 2 && x.rank() > 2 && x.dims[1] > 1 && x.strides[1] == 1 && x.strides.back() > 1 &&
            normalizer.subtracts_mean && !addend && !call.has(2) && call.input(1).size() == 1 &&
            call.input(1).rank() <= 1) {
          const Dims channels{x.dims[1]};
          Call group_call{{x, to_dense(call.input(1).broadcast_to(channels)), Tensor::zeros(DType::f32, channels)}};
          call.output() = normalize_groups(group_call, 1, normalizer.epsilon);
          return;
        }
        const auto reuse_or_allocate = [&](const Tensor& input) {
          const bool is_reusable = input && input.dims == shape && input.is_dense() && input.is_reusable();
          return is_reusable ? input : Tensor::empty(DType::f32, shape);
        };
        const Tensor output = call.output() = reuse_or_allocate(x);
        float* sums = nullptr;
        if (call.outputs.size() > 1) sums = (call.outputs[1] = reuse_or_allocate(call.input(3))).data<float>();
        const RowSource x_rows(x, shape, axis), addend_rows(addend, shape, axis);
        normalizer.normalize_rows(output, axis, call.input(1), call.optional(2),
                                  [&](int64_t row, float* target, int64_t row_size) {
                                    if (!addend) return x_rows.get_row(row);
                                    if (sums) target = sums + row * row_size;
                                    add_rows(target, x_rows.get_row(row), addend_rows.get_row(row), row_size);
                                    return const_cast<const float*>(target);
                                  });
      });
}

KernelPtr make_embedding_normalization(const Attributes& attributes) {
  return make_function_kernel(Layout::dense, Layout::dense, [normalizer = Normalizer(attributes)](Call& call) {
    const int64_t width = call.input(3).dim(-1);
    Dims shape = call.optional(2).dims;
    for (size_t input_index = 3; input_index < call.inputs.size(); input_index += 2) {
      check(call.input(input_index).rank() == 2 && call.input(input_index).dims[1] == width,
            "each embedding table must have shape [rows, ", width, "]; got ", call.input(input_index).dims);
      shape = broadcast_shapes(shape, call.input(input_index + 1).dims + Dims{width});
    }
    check(shape.back() == width, "the addend's last axis must broadcast to the embedding size ", width, "; got ",
          shape.back());
    const int axis = shape.size() - 1;
    std::vector<Tensor> indices;
    for (size_t input_index = 4; input_index < call.inputs.size(); input_index += 2)
      indices.push_back(to_dense(cast(call.input(input_index), DType::i64).broadcast_to(shape.slice(0, axis))));
    const RowSource addend(call.optional(2), shape, axis);
    call.output() = Tensor::empty(DType::f32, shape);
    normalizer.normalize_rows(
        call.output(), axis, call.input(0), call.optional(1), [&](int64_t row, float* target, int64_t) {
          const float* sum = addend.get_row(row);
          for (size_t lookup = 0; lookup < indices.size(); ++lookup) {
            const Tensor& table = call.inputs[3 + 2 * lookup];
            const float* entry =
                table.data<float>() + normalize_index(indices[lookup].data<int64_t>()[row], table.dims[0]) * width;
            if (sum) add_rows(target, sum, entry, width);
            sum = sum ? target : entry;
          }
          return sum;
        });
  });
}

static const KernelFactory factories[] = {{"normalization", make_normalization},
                                          {"embedding_normalization", make_embedding_normalization}};

}  // namespace opweld
