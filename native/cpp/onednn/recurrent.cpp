// LSTM and GRU on oneDNN, with the default activations. op, direction, layout, linear_before_reset: as in ONNX.
// weights, recurrent_weights: [1, directions, inputs, gates, hidden]. bias: [1, directions, gates, hidden].
#include "ops/rnn/recurrent.h"

#include <mutex>

#include "onednn/defects.h"
#include "onednn/engine.h"
#include "onednn/onednn.h"
#include "runtime/copy.h"
#include "runtime/shape_cache.h"

namespace opweld::onednn {
namespace {

class OnednnRecurrent : public Kernel {
 public:
  explicit OnednnRecurrent(const Attributes& attributes)
      : is_lstm_(attributes["op"].text() == "LSTM"),
        linear_before_reset_(attributes.integer("linear_before_reset", 0)),
        batch_first_(attributes.integer("layout", 0)),
        direction_(attributes["direction"].text() == "forward"   ? dnnl::rnn_direction::unidirectional_left2right
                   : attributes["direction"].text() == "reverse" ? dnnl::rnn_direction::unidirectional_right2left
                                                                 : dnnl::rnn_direction::bidirectional_concat),
        weights_{attributes.copy_tensor("weights"), attributes.copy_tensor("recurrent_weights")},
        bias_(attributes.copy_tensor("bias")) {}

  Layout accepts(int) const override { return Layout::strided; }

  void run(Call& call) const override {
    const Recurrence recurrence(call, batch_first_, weights_[0].dim(1), weights_[0].dim(2), weights_[0].dim(4));
    if (recurrence.y.size() > 0) {
      const auto wrap_state = [](const Tensor& state) {
        return wrap_tensor(reshape_tensor(state, Dims{1} + state.dims));
      };
      const Tensor initial_h = copy_to_dense(recurrence.h),
                   initial_c = is_lstm_ ? copy_to_dense(recurrence.c) : initial_h;
      const Tensor y =
          reshape_tensor(recurrence.y, {recurrence.steps, recurrence.batch, recurrence.directions * recurrence.hidden});
      Arguments arguments = {{DNNL_ARG_SRC_LAYER, wrap_tensor(recurrence.x)},
                             {DNNL_ARG_SRC_ITER, wrap_state(initial_h)},
                             {DNNL_ARG_BIAS, wrap_tensor(bias_)},
                             {DNNL_ARG_DST_LAYER, wrap_tensor(y)},
                             {DNNL_ARG_DST_ITER, wrap_state(recurrence.h)}};
      if (is_lstm_)
        arguments.insert(
            {{DNNL_ARG_SRC_ITER_C, wrap_state(initial_c)}, {DNNL_ARG_DST_ITER_C, wrap_state(recurrence.c)}});
      const OneDnnThreads threads(recurrence.y.size() * recurrence.hidden / 4);
      const CachedPrimitive cached =
          primitives_.get({recurrence.x.dims, {threads.size()}}, [&] { return create_primitive(arguments); });
      arguments.insert({{DNNL_ARG_WEIGHTS_LAYER, cached.weights[0]}, {DNNL_ARG_WEIGHTS_ITER, cached.weights[1]}});
      execute_primitive(cached.primitive, std::move(arguments));
    }
    recurrence.set_outputs(call, batch_first_);
  }

 private:
  struct CachedPrimitive {
    dnnl::primitive primitive;
    dnnl::memory weights[2];
  };

  CachedPrimitive create_primitive(const Arguments& arguments) const {
    const auto describe_argument = [&](int argument) { return arguments.at(argument).get_desc(); };
    const auto describe_weights = [&](int index) {
      const Dims& dims = weights_[index].dims;
      return Descriptor({dims.begin(), dims.end()}, dnnl::memory::data_type::f32, FormatTag::any);
    };
    const Descriptor x = describe_argument(DNNL_ARG_SRC_LAYER), y = describe_argument(DNNL_ARG_DST_LAYER),
                     state = describe_argument(DNNL_ARG_SRC_ITER);
    const auto create_primitive_desc = [&](auto primitive_desc,
                                           const auto&... descriptors) -> dnnl::rnn_primitive_desc_base {
      return decltype(primitive_desc)(get_engine(), dnnl::prop_kind::forward_inference, direction_, descriptors...,
                                      make_primitive_attr());
    };
    const Descriptor bias = describe_argument(DNNL_ARG_BIAS);
    auto primitive_desc =
        is_lstm_ ? create_primitive_desc(dnnl::lstm_forward::primitive_desc(), x, state, state, describe_weights(0),
                                         describe_weights(1), bias, y, state, state)
        : linear_before_reset_ ? create_primitive_desc(dnnl::lbr_gru_forward::primitive_desc(), x, state,
                                                       describe_weights(0), describe_weights(1), bias, y, state)
                               : create_primitive_desc(dnnl::gru_forward::primitive_desc(), x, state,
                                                       describe_weights(0), describe_weights(1), bias, y, state);
    if (linear_before_reset_ && has_lbr_gru_defect(*version(), weights_[0].dim(4))) skip_brgemm(primitive_desc);
    return {dnnl::primitive(primitive_desc),
            {get_packed_weights(0, primitive_desc.weights_layer_desc()),
             get_packed_weights(1, primitive_desc.weights_iter_desc())}};
  }

  // Caches the most recent layout, which most shapes share.
  dnnl::memory get_packed_weights(int index, const Descriptor& layout) const {
    std::lock_guard lock(mutex_);
    if (!packed_weights_[index] || packed_weights_[index].get_desc() != layout) {
      const dnnl::memory source = wrap_tensor(weights_[index]), target(layout, get_engine());
      execute_primitive(dnnl::reorder(source, target, make_primitive_attr()),
                        {{DNNL_ARG_FROM, source}, {DNNL_ARG_TO, target}});
      packed_weights_[index] = target;
    }
    return packed_weights_[index];
  }

  bool is_lstm_, linear_before_reset_, batch_first_;
  dnnl::rnn_direction direction_;
  Tensor weights_[2], bias_;
  ShapeCache<CachedPrimitive> primitives_;
  mutable std::mutex mutex_;
  mutable dnnl::memory packed_weights_[2];
};

const KernelFactory recurrent_factory("onednn_recurrent", [](const Attributes& attributes) -> KernelPtr {
  return std::make_shared<OnednnRecurrent>(attributes);
});

}  // namespace
}  // namespace opweld::onednn
