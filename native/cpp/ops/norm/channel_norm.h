// Normalizations with a scale and a shift per channel. They keep the input's layout.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// The call's inputs are x, a scale and a shift per channel. The result has the layout of x.
Tensor normalize_groups(const Call& call, int64_t group_size, float epsilon);

// Inputs: x, scale, shift, mean, variance. epsilon.
KernelPtr make_batch_norm(const Attributes& attributes);

// Inputs: x, scale, shift. epsilon, and num_groups, without which each channel is a group.
KernelPtr make_group_norm(const Attributes& attributes);

}  // namespace opweld
