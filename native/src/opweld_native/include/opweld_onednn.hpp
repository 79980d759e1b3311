// For a kernel from another package that runs oneDNN's primitives. Its opweld_kernel sets onednn_major to
// DNNL_VERSION_MAJOR, and its module links with opweld_native.get_onednn_library().
// SPDX-License-Identifier: Apache-2.0
#ifndef OPWELD_ONEDNN_HPP
#define OPWELD_ONEDNN_HPP

#include <oneapi/dnnl/dnnl.hpp>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "opweld_kernel.h"

namespace opweld_onednn {

inline dnnl::memory::data_type data_type(int32_t dtype) {
  using Type = dnnl::memory::data_type;
  switch (dtype) {
    case OPWELD_FLOAT32: return Type::f32;
    case OPWELD_FLOAT16: return Type::f16;
    case OPWELD_BFLOAT16: return Type::bf16;
    case OPWELD_INT32: return Type::s32;
    case OPWELD_INT8: return Type::s8;
    case OPWELD_UINT8: return Type::u8;
    default: throw std::invalid_argument("expected a dtype that oneDNN supports; got " + std::to_string(dtype));
  }
}

// One run of one step, in oneDNN's terms. Its functions throw; `guarded` reports that to the executor.
class Call {
 public:
  explicit Call(opweld_call* call) : call_(call) {
    engine_.reset(static_cast<dnnl_engine_t>(call->onednn_engine), /*weak=*/true);
  }

  const dnnl::engine& engine() const { return engine_; }

  // Pass these to each primitive: oneDNN's own scratchpad is not safe for concurrent requests.
  static dnnl::primitive_attr attributes() {
    dnnl::primitive_attr result;
    result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    return result;
  }

  // A dense, read-only input. A scalar gets one axis, as oneDNN has no rank 0.
  dnnl::memory input(int32_t index) const {
    if (index < 0 || index >= call_->input_count)
      throw std::out_of_range("expected an input index below " + std::to_string(call_->input_count) + "; got " +
                              std::to_string(index));
    const opweld_tensor& x = call_->inputs[index];
    return wrap_dense({x.dims, x.dims + x.rank}, x.dtype, const_cast<void*>(x.data));
  }

  dnnl::memory new_output(int32_t index, int32_t dtype, const dnnl::memory::dims& dims) const {
    return wrap_dense(dims, dtype,
                      check_allocation(call_->new_output(call_, index, dtype, int32_t(dims.size()), dims.data())));
  }

  // Memory in any layout, valid until the step ends.
  dnnl::memory scratch(const dnnl::memory::desc& layout) const {
    return {layout, engine_, check_allocation(call_->scratch(call_, layout.get_size()))};
  }

  // Runs a primitive that was created with `attributes()` on the session's threads, and waits for it.
  void execute(const dnnl::primitive& primitive, std::unordered_map<int, dnnl::memory> arguments) const {
    dnnl_memory_desc_t scratchpad = nullptr;
    const auto query = dnnl_primitive_desc_query_md(primitive.get_primitive_desc(), dnnl_query_scratchpad_md, 0);
    dnnl::error::wrap_c_api(dnnl_memory_desc_clone(&scratchpad, query), "could not query the primitive's scratchpad");
    arguments.emplace(DNNL_ARG_SCRATCHPAD, scratch(dnnl::memory::desc(scratchpad)));
    dnnl::stream stream;
    stream.reset(static_cast<dnnl_stream_t>(call_->onednn_stream), /*weak=*/true);
    primitive.execute(stream, arguments);
    stream.wait();
  }

 private:
  static void* check_allocation(void* memory) { return memory ? memory : throw std::bad_alloc(); }

  dnnl::memory wrap_dense(dnnl::memory::dims dims, int32_t dtype, void* data) const {
    if (dims.empty()) dims = {1};
    return {{dims, data_type(dtype), /*strides=*/dnnl::memory::dims()}, engine_, data};
  }

  opweld_call* call_;
  dnnl::engine engine_;
};

// For a kernel's `run` to return: calls function(Call), and turns an exception into a failed request.
template <class Function>
int guarded(opweld_call* call, Function&& function) {
  try {
    function(Call(call));
    return OPWELD_OK;
  } catch (const std::exception& error) {
    return call->fail(call, error.what());
  }
}

}  // namespace opweld_onednn

#endif
