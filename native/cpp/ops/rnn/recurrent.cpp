#include "ops/rnn/recurrent.h"

#include "runtime/copy.h"

namespace opweld {

static const Dims kSwapFirstAxes = {1, 0, 2};

Recurrence::Recurrence(const Call& call, bool batch_first, int64_t directions, int64_t input_size, int64_t hidden)
    : directions(directions), hidden(hidden) {
  const Tensor& input = call.input(0);
  check(input.rank() == 3 && input.dims[2] == input_size, "X must have rank 3 and a last axis of size ", input_size,
        "; got shape ", input.dims);
  x = to_dense(batch_first ? input.transposed(kSwapFirstAxes) : input);
  x.data<float>();
  steps = x.dims[0];
  batch = x.dims[1];
  y = Tensor::empty(DType::f32, {steps, batch, directions, hidden});
  const Dims shape = {directions, batch, hidden}, expected_shape = batch_first ? shape.permuted(kSwapFirstAxes) : shape;
  const auto copy_initial_state = [&](int index) {
    if (!call.has(index)) return Tensor::zeros(DType::f32, shape);
    const Tensor& state = call.input(index);
    check(state.dims == expected_shape, "the initial state must have shape ", expected_shape, "; got ", state.dims);
    return copy_to_dense(batch_first ? state.transposed(kSwapFirstAxes) : state);
  };
  h = copy_initial_state(5);
  c = copy_initial_state(6);
}

void Recurrence::set_outputs(Call& call, bool batch_first) const {
  if (batch_first)
    call.outputs = {y.transposed({1, 0, 2, 3}), h.transposed(kSwapFirstAxes), c.transposed(kSwapFirstAxes)};
  else
    call.outputs = {y.transposed({0, 2, 1, 3}), h, c};
}

}  // namespace opweld
