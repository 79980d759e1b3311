// Runs the calls of several requests as one call of a row-wise kernel, which then reads its weights once.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// The rows of the call's first input, or 0 if it does not have the row axes.
int64_t count_rows(const Call& call, int row_axis_count);

// Concatenates the rows of the calls' inputs, runs the kernel, and sets each call's outputs to views of the result.
// If it throws, the inputs are unchanged.
void run_merged_rows(const Kernel& kernel, int row_axis_count, const std::vector<Call*>& calls);

}  // namespace opweld
