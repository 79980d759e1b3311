#include "ops/norm/channel_norm.h"

#include <cmath>

#include "ops/conv/pool.h"
#include "ops/tensor/elementwise.h"
#include "runtime/copy.h"
#include "ukernels/rows.h"

namespace opweld {
namespace {

const float* get_channel_parameter(const Call& call, int index) {
  const Tensor& parameter = call.input(index);
  check(parameter.size() == call.input(0).dim(1), "input ", index, " must have ", call.input(0).dim(1),
        " elements, one per channel; got shape ", parameter.dims);
  return parameter.data<float>();
}

// (x - means) * scale / sqrt(variances + epsilon) + shift, with statistics of shape [batch or 1, channels].
Tensor apply_normalization(const Call& call, const Tensor& means, const Tensor& variances, float epsilon) {
  const Tensor& x = call.input(0);
  const float* scale = get_channel_parameter(call, 1);
  get_channel_parameter(call, 2);
  const Dims ones = Dims::filled(x.rank() - 2, 1);
  const Tensor factors = Tensor::empty(DType::f32, means.dims + ones);
  for (int64_t index = 0, count = factors.size(); index < count; ++index)
    factors.data<float>()[index] = scale[index % x.dims[1]] / std::sqrt(variances.data<float>()[index] + epsilon);
  const Tensor centers = reshape_tensor(means, factors.dims),
               shift = reshape_tensor(call.input(2), Dims{x.dims[1]} + ones);
  using simd::MapKind;
  return run_program({{{MapKind::sub}, 0, 1}, {{MapKind::mul}, 4, 2}, {{MapKind::add}, 5, 3}},
                     {&x, &centers, &factors, &shift});
}

// Replaces each element by the mean of its group.
void compute_group_means(const Tensor& channel_values, int64_t group_size) {
  for (float *group = channel_values.data<float>(), *end = group + channel_values.size(); group < end;
       group += group_size) {
    double sum = 0;
    for (int64_t index = 0; index < group_size; ++index) sum += group[index];
    std::fill_n(group, group_size, sum / group_size);
  }
}

struct Moments {
  Tensor means, variances;

  Moments(const Tensor& x, int64_t group_size) : means(compute_channel_means(x)) {
    compute_group_means(means, group_size);
    variances = compute_channel_means(x, means);
    compute_group_means(variances, group_size);
  }

  bool needs_mean_correction() const {
    const float *mean = means.data<float>(), *variance = variances.data<float>();
    for (int64_t index = 0, count = means.size(); index < count; ++index)
      if (mean[index] * mean[index] > simd::kMaxSquaredMeanRatio * variance[index] || std::isinf(variance[index]))
        return true;
    return false;
  }
};

}  // namespace

Tensor normalize_groups(const Call& call, int64_t group_size, float epsilon) {
  const Tensor& x = call.input(0);
  const Moments moments(x, group_size);
  if (!moments.needs_mean_correction()) return apply_normalization(call, moments.means, moments.variances, epsilon);
  // Subtracting the rounded means is exact, and the means of the differences are the rounding errors.
  const Tensor centers = reshape_tensor(moments.means, moments.means.dims + Dims::filled(x.rank() - 2, 1));
  const Call centered{{run_program({{{simd::MapKind::sub}, 0, 1}}, {&x, &centers}), call.input(1), call.input(2)}};
  const Moments corrected(centered.input(0), group_size);
  return apply_normalization(centered, corrected.means, corrected.variances, epsilon);
}

KernelPtr make_batch_norm(const Attributes& attributes) {
  return make_function_kernel(Layout::strided, Layout::dense, [epsilon = attributes["epsilon"].real()](Call& call) {
    get_channel_parameter(call, 3);
    get_channel_parameter(call, 4);
    call.output() =
        apply_normalization(call, reshape_tensor(call.input(3), {1, call.input(0).dim(1)}), call.input(4), epsilon);
  });
}

KernelPtr make_group_norm(const Attributes& attributes) {
  const float epsilon = attributes["epsilon"].real();
  return make_function_kernel(
      Layout::strided, Layout::dense, [=, group_count = attributes.integer("num_groups", -1)](Call& call) {
        const Tensor& x = call.input(0);
        check(group_count == -1 || (group_count > 0 && x.dim(1) % group_count == 0),
              "num_groups must be a positive divisor of the channel count ", x.dim(1), "; got ", group_count);
        call.output() = normalize_groups(call, group_count == -1 ? 1 : x.dim(1) / group_count, epsilon);
      });
}

static const KernelFactory factories[] = {{"batch_norm", make_batch_norm}, {"group_norm", make_group_norm}};

}  // namespace opweld
