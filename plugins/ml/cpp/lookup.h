// Encoders of numeric inputs: each element is looked up in a sorted list of keys.
#pragma once

#include <memory>
#include <vector>

#include "kernel.h"

namespace ml {

// A key is an integer, or the bit pattern of a float64 with canonical zero and NaN. Keys are sorted and
// unique. `values` has `item_bytes` bytes per key, followed by the default value.
std::unique_ptr<Kernel> make_label_encoder(std::vector<int64_t> keys, std::vector<uint8_t> values, int item_bytes,
                                           int32_t dtype);

// `columns` has each key's output column, below `category_count`. A float input is truncated to an integer.
std::unique_ptr<Kernel> make_one_hot_encoder(std::vector<int64_t> keys, std::vector<int64_t> columns,
                                             int64_t category_count, bool allows_unknown);

}  // namespace ml
