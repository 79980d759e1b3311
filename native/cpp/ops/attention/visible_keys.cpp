// Finds the keys that are unmasked for at least one query. opweld_native.rows describes the inputs and attributes.
#include <cmath>

#include "ops/attention/masks.h"
#include "runtime/parallel.h"

namespace opweld {
namespace {

constexpr float kMaskedThreshold = -1e30f;

KernelPtr make_visible_keys(const Attributes& attributes) {
  const AttentionMasks::Constants constants(attributes);
  const float margin = attributes.real("margin", INFINITY), floor = attributes.real("floor", NAN);
  const float fully_masked_threshold = attributes.real("blind", -INFINITY);
  const bool fully_masked_gives_nan = attributes.integer("blind_gives_nan", 0);
  return make_function_kernel(Layout::dense, Layout::strided, [=](Call& call) {
    const Dims output_shape = call.input(0).to_dims();
    check(output_shape.size() == 2, "the shape input must be [batch_size, key_count]; got ", output_shape);
    AttentionMasks masks(call, 1, constants);
    const Dims shape = masks.broadcast_with({output_shape[0], 1, 1, output_shape[1]});
    check(shape[0] == output_shape[0] && shape[3] == output_shape[1],
          "the masks must have the batch size and key count ", output_shape, "; got shape ", shape);
    const int64_t head_count = masks.is_varying_along(1) ? shape[1] : 1,
                  query_count = masks.is_varying_along(2) ? shape[2] : 1;
    const Tensor& live_queries = call.optional(1 + AttentionMasks::kInputCount);
    check(!live_queries || live_queries.dims == Dims{output_shape[0], shape[2]}, "the query mask must have shape [",
          output_shape[0], ", ", shape[2], "]; got ", live_queries.dims);
    const Tensor output = call.output() = Tensor::zeros(DType::boolean, output_shape);
    const Tensor fully_masked = Tensor::zeros(DType::boolean, {output_shape[0], query_count});
    if (call.outputs.size() > 1) call.outputs[1] = fully_masked;
    const TokenSpan keys{nullptr, 0, output_shape[1]};
    if (shape.product() == 0) return;
    const bool skips_out_of_bounds = !masks.has_bias_or_keep() && masks.fill() <= kMaskedThreshold;
    parallel_for(output_shape[0], output_shape.product() * head_count * query_count, [&](int64_t begin, int64_t end) {
      std::vector<float> sums(keys.count), scratch(keys.count);
      for (int64_t sequence = begin; sequence < end; ++sequence) {
        uint8_t* is_visible = reinterpret_cast<uint8_t*>(output.data<bool>()) + sequence * keys.count;
        // In reverse: with a causal mask the last query marks the most keys, and the loop ends once all are marked.
        for (int64_t row = head_count * query_count, first_masked = 0; row-- > 0;) {
          while (first_masked < keys.count && is_visible[first_masked]) ++first_masked;
          if (first_masked == keys.count) break;
          const Query query{sequence, row / query_count, row % query_count};
          if (live_queries && masks.is_varying_along(2) &&
              !live_queries.data<bool>()[sequence * live_queries.strides[0] + query.position * live_queries.strides[1]])
            continue;
          Range range = skips_out_of_bounds ? masks.get_unmasked_range(query, keys) : Range{0, keys.count};
          float row_max = masks.compute_additive_mask(sums.data(), query, keys.slice(range), scratch.data());
          // Adding a score to a large mask rounds it, so the margin grows with the mask.
          const auto compute_threshold = [&] {
            return std::isnan(floor) ? row_max - margin - std::abs(row_max) * 1e-6f : floor;
          };
          if (range.size() < keys.count && !(masks.fill() < compute_threshold())) {
            range = {0, keys.count};
            row_max = masks.compute_additive_mask(sums.data(), query, keys, scratch.data());
          }
          if (row_max < fully_masked_threshold && !(fully_masked_gives_nan && row_max == -INFINITY)) {
            fully_masked.data<bool>()[sequence * query_count + query.position] = true;
            continue;
          }
          const float threshold = compute_threshold(), *const sum = sums.data();
          for (int64_t key = 0, count = range.size(), first = range.first; key < count; ++key)
            is_visible[first + key] |= !(sum[key] < threshold);
        }
      }
    });
  });
}

const KernelFactory factory("visible_keys", make_visible_keys);

}  // namespace
}  // namespace opweld
