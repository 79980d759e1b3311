// Runs a sequence of layers, and chooses per request which of them stream and how threads partition the work.
#pragma once

#include "ops/conv/layer.h"

namespace opweld {

struct ChainNode {
  const Layer* layer;
  // The indices of its sources, then of its post-ops' operands. Values are numbered: first the chain's inputs, then
  // each layer's output.
  std::vector<int64_t> operands;
};

// The first layer reads input 0.
Tensor run_chain(const std::vector<ChainNode>& nodes, std::vector<Tensor> inputs);

}  // namespace opweld
