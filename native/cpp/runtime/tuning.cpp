#include "runtime/tuning.h"

namespace opweld {

const TuningConfig& get_tuning_config() {
  static const TuningConfig config;  // no measurement so far calls for another row
  return config;
}

}  // namespace opweld
