// LSTM, GRU and RNN. Inputs and outputs are ONNX's, and so are the attributes op, direction and layout.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// The validated tensors of a call, time-major for either layout.
struct Recurrence {
  int64_t steps, batch, directions, hidden;
  Tensor x;     // [steps, batch, inputs], dense
  Tensor y;     // [steps, batch, directions, hidden], uninitialized
  Tensor h, c;  // [directions, batch, hidden]: copies of the initial states, which become the final ones

  Recurrence(const Call& call, bool batch_first, int64_t directions, int64_t input_size, int64_t hidden);
  void set_outputs(Call& call, bool batch_first) const;
};

// Uses PackedMatrix, and supports every option. input_forget, linear_before_reset.
// weights, recurrent_weights: packed once and used in place of the inputs.
// activations: for each direction in turn, its activations, each a list of (name, alpha, beta).
KernelPtr make_packed_recurrent(const Attributes& attributes);

}  // namespace opweld
