#pragma once

#include "runtime/error.h"

namespace opweld {

// A kernel violated the C interface, independently of the request's values. Python sees it as opweld.PluginError.
struct ContractViolation : Error {
  using Error::Error;
};

template <class... Parts>
void check_contract(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw ContractViolation(message.str());
}

}  // namespace opweld
