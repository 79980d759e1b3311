// Runs a plan on Python objects.
#pragma once

#include "python/arrays.h"
#include "runtime/batcher.h"

namespace opweld {

// `stop_flag` and `in_place` are as for Program.run in executor.py. `batcher` and `profile` may be null.
py::list run_plan(const Plan& plan, const py::list& inputs, int thread_count, py::handle stop_flag, py::handle in_place,
                  Batcher* batcher, Profile* profile);

// Runs the plan, and returns its PlanProfile as nested dicts and lists.
py::dict profile_plan(const Plan& plan, const py::list& inputs, int thread_count);

}  // namespace opweld
