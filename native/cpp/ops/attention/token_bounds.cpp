// The positions of a step's tokens in a KV cache. opweld_native.attention describes the inputs and outputs.
#include "ops/attention/cache.h"

namespace opweld {
namespace {

void compute_token_bounds(Call& call, bool is_causal) {
  const std::vector<int64_t> last_indices = call.input(0).to_integers();
  const int64_t batch_size = last_indices.size();
  const int64_t query_count = read_capacity(call.input(1)), new_key_count = read_capacity(call.input(2));
  const int64_t limit_count = is_causal ? query_count : 1;
  int64_t* positions = (call.outputs.at(0) = Tensor::empty(DType::i64, {batch_size, query_count})).data<int64_t>();
  int64_t* past_lengths = (call.outputs.at(1) = Tensor::empty(DType::i64, {batch_size})).data<int64_t>();
  int64_t* limits = (call.outputs.at(2) = Tensor::empty(DType::i64, {batch_size, 1, limit_count, 1})).data<int64_t>();
  for (const int64_t last_index : last_indices) {
    const int64_t total_length = last_index + 1, unpadded_count = std::clamp<int64_t>(total_length, 0, query_count);
    const int64_t first_position = total_length - unpadded_count;
    *past_lengths++ = total_length - std::min(unpadded_count, new_key_count);
    for (int64_t query = 0; query < query_count; ++query) *positions++ = first_position + query;
    for (int64_t query = 0; query < limit_count; ++query)
      *limits++ = is_causal ? std::min(first_position + query, last_index) : last_index;
  }
}

KernelPtr make_token_bounds(const Attributes& attributes) {
  return make_function_kernel(
      Layout::dense, Layout::dense,
      [is_causal = attributes["causal"].integer() != 0](Call& call) { compute_token_bounds(call, is_causal); });
}

const KernelFactory factory("token_bounds", make_token_bounds);

}  // namespace
}  // namespace opweld
