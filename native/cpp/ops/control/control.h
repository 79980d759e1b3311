// If, Loop and Scan. A body is a plan; captured outer-scope values are the last inputs of the body and of the step.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// Long loops call this ten times a second. It throws to end the run.
inline void (*check_interrupt)() = [] {};

// then_branch, else_branch.
KernelPtr make_if(const Attributes& attributes);

// body. carried: the number of loop-carried values.
// empty: the value of each scan output after zero iterations.
KernelPtr make_loop(const Attributes& attributes);

// body, carried, empty: as for Loop. inputs, outputs: (axis, is_reversed) for each scan input and scan output.
KernelPtr make_scan(const Attributes& attributes);

}  // namespace opweld
