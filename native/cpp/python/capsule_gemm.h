// The packed GEMM of opweld_kernel.h.
#pragma once

#include <pybind11/pybind11.h>

#include "gemm/packed_matrix.h"
#include "opweld_kernel.h"

struct opweld_packed_matrix : opweld::PackedMatrix {
  // `weights` is [k, columns], with any strides. `bias` is [columns], or omitted.
  opweld_packed_matrix(const opweld::Tensor& weights, const opweld::Tensor& bias, opweld::Lifetime lifetime);
};

namespace opweld {

// Validates `args` and runs it. `is_whole_result` allows the GEMV, whose rounding must not depend on a loop's chunks.
void run_capsule_gemm(const opweld_packed_matrix* matrix, const opweld_gemm_args* args, bool is_whole_result);

// Adds `pack_matrix` to the module.
void bind_capsule_gemm(pybind11::module_& module);

}  // namespace opweld
