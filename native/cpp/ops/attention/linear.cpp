// ONNX's LinearAttention, without the output of every token's state.
#include <cmath>

#include "ops/tensor/elementwise.h"
#include "runtime/kernel.h"
#include "runtime/parallel.h"
#include "runtime/range.h"
#include "ukernels/linear_attention.h"

namespace opweld {
namespace {

enum Input { kQuery, kKey, kValue, kPast, kDecay, kBeta };
constexpr const char* kInputNames[] = {"query", "key", "value", "past_state", "decay", "beta"};
constexpr int64_t kStripColumns = 32;  // of the state; columns are independent, so threads may split a head

class LinearAttention : public Kernel {
 public:
  explicit LinearAttention(const Attributes& attributes)
      : query_head_count_(attributes["q_num_heads"].integer()),
        key_head_count_(attributes["kv_num_heads"].integer()),
        value_head_count_(attributes["v_num_heads"].integer() ? attributes["v_num_heads"].integer() : key_head_count_),
        scale_(attributes["scale"].real()) {
    check(key_head_count_ > 0 && value_head_count_ > 0 && query_head_count_ > 0 &&
              value_head_count_ % key_head_count_ == 0 && query_head_count_ % key_head_count_ == 0 &&
              (value_head_count_ == key_head_count_ || query_head_count_ == key_head_count_),
          "q_num_heads and v_num_heads must be positive multiples of kv_num_heads, and one must equal it; got "
          "q_num_heads=",
          query_head_count_, ", v_num_heads=", value_head_count_, ", kv_num_heads=", key_head_count_);
    const std::string& rule = attributes["update_rule"].text();
    has_decay_ = rule == "gated" || rule == "gated_delta";
    has_beta_ = rule == "delta" || rule == "gated_delta";
    check(has_decay_ || has_beta_ || rule == "linear", "update_rule must be linear, gated, delta or gated_delta; got '",
          rule, "'");
  }

  void run(Call& call) const override {
    const Tensor& query = call.input(kQuery);
    check(query.rank() == 3, "query must have rank 3; got shape ", query.dims);
    const int64_t batch_size = query.dims[0], token_count = query.dims[1], key_size = query.dims[2] / query_head_count_;
    const int64_t value_size = call.input(kValue).dim(-1) / value_head_count_,
                  group_size = query_head_count_ / key_head_count_;
    check(call.has(kDecay) == has_decay_ && call.has(kBeta) == has_beta_, "update_rule requires ",
          has_decay_ ? "a" : "no", " decay input and ", has_beta_ ? "a" : "no", " beta input; got shapes ",
          call.optional(kDecay).dims, " and ", call.optional(kBeta).dims);
    const bool has_row_decay = has_decay_ && call.input(kDecay).dim(-1) != value_head_count_;
    const bool shares_beta = has_beta_ && call.input(kBeta).dim(-1) == 1;
    const auto require_shape = [&](Input input, const Dims& shape) {
      check(!call.has(input) || call.input(input).dims == shape, kInputNames[input], " has the shape ",
            call.optional(input).dims, "; expected ", shape);
    };
    const Dims state_shape{batch_size, value_head_count_, key_size, value_size};
    require_shape(kQuery, {batch_size, token_count, query_head_count_ * key_size});
    require_shape(kKey, {batch_size, token_count, key_head_count_ * key_size});
    require_shape(kValue, {batch_size, token_count, value_head_count_ * value_size});
    require_shape(kPast, state_shape);
    require_shape(kDecay, {batch_size, token_count, has_row_decay ? value_head_count_ * key_size : value_head_count_});
    require_shape(kBeta, {batch_size, token_count, shares_beta ? 1 : value_head_count_});
    const Tensor decay_factors =
        has_decay_ ? run_program({{{simd::MapKind::exp}, 0, 0}}, {&call.input(kDecay)}) : Tensor();
    const Tensor& past = call.optional(kPast);
    const Tensor state = past && past.is_reusable() ? past : Tensor::empty(DType::f32, state_shape);
    const Tensor output =
        Tensor::empty(DType::f32, {batch_size, token_count, value_head_count_ * group_size * value_size});
    const int64_t work = state.size() * (token_count + 1) / 2, strip_count = divide_up(value_size, kStripColumns);
    const int64_t tile_count =
        choose_tile_count(choose_thread_count(work), batch_size * value_head_count_, {strip_count});
    parallel_tasks(batch_size * value_head_count_ * tile_count, work, [&](int64_t tile, int) {
      const Range strips = Range{0, strip_count}.part(tile % tile_count, tile_count);
      const int64_t task = tile / tile_count;
      const int64_t head = task % value_head_count_, key_head = head / (value_head_count_ / key_head_count_);
      const auto get_operand = [&](const Tensor& x, int64_t column) -> simd::LinearAttentionHead::Operand {
        if (!x) return {};
        return {x.data<float>() + task / value_head_count_ * token_count * x.dims[2] + column, x.dims[2]};
      };
      OPWELD_SIMD(run_linear_attention)(
          {token_count, key_size, value_size, group_size, get_operand(query, key_head * group_size * key_size),
           get_operand(call.input(kKey), key_head * key_size), get_operand(call.input(kValue), head * value_size),
           get_operand(decay_factors, has_row_decay ? head * key_size : head),
           get_operand(call.optional(kBeta), shares_beta ? 0 : head), has_row_decay,
           scale_ ? scale_ : 1 / std::sqrt(float(key_size)),
           past ? past.data<float>() + task * key_size * value_size : nullptr,
           state.data<float>() + task * key_size * value_size,
           const_cast<float*>(get_operand(output, head * group_size * value_size).data), output.dims[2]},
          strips.first * kStripColumns, std::min(strips.last * kStripColumns, value_size));
    });
    call.output() = output;
    if (call.outputs.size() > 1) call.outputs[1] = state;
  }

 private:
  int64_t query_head_count_, key_head_count_, value_head_count_;
  float scale_;
  bool has_decay_, has_beta_;
};

const KernelFactory factory("linear_attention", [](const Attributes& attributes) -> KernelPtr {
  return std::make_shared<LinearAttention>(attributes);
});

}  // namespace
}  // namespace opweld
