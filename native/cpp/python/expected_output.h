// The inferred types and shapes of a step's outputs, against which a plugin's own kernel is checked.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace opweld {

// A fixed size, the (input, axis) of an equal dimension, or nullopt if unknown.
using ExpectedSize = std::optional<std::variant<int64_t, std::pair<int, int>>>;
using ExpectedOutput = std::pair<std::optional<std::string>, std::optional<std::vector<ExpectedSize>>>;

template <class GetInputDim>
std::optional<int64_t> resolve_expected_size(const ExpectedSize& size, GetInputDim get_input_dim) {
  if (!size) return {};
  const auto* source = std::get_if<std::pair<int, int>>(&*size);
  return source ? get_input_dim(source->first, source->second) : std::get<int64_t>(*size);
}

}  // namespace opweld
