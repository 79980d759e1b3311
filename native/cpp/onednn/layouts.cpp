// Reshapes and reorders on oneDNN's memory descriptors.
#include <dnnl_debug.h>

#include "onednn/engine.h"
#include "ops/tensor/reshape.h"
#include "runtime/copy.h"

namespace opweld::onednn {
namespace {

// A reorder generates code for each shape, which is profitable only if copy_into would copy many short runs.
bool is_reorder_profitable(const Tensor& tensor) {
  constexpr int64_t kMaxContiguousRun = 32, kMaxStridedRun = 15, kMinRunCount = 4096;
  if (tensor.dtype != DType::f32 || !tensor.is_compact()) return false;
  int64_t run_length = 1, stride = 0;  // of the trailing axes that have one uniform stride
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.dims[axis] == 1) continue;
    if (run_length == 1) stride = tensor.strides[axis];
    if (tensor.strides[axis] != stride * run_length) break;
    run_length *= tensor.dims[axis];
  }
  return run_length <= (stride == 1 ? kMaxContiguousRun : kMaxStridedRun) && tensor.size() >= run_length * kMinRunCount;
}

Tensor reshape_or_reorder(const Tensor& tensor, const Dims& shape) {
  if (std::optional<Tensor> view = tensor.try_reshape(shape)) return std::move(*view);
  if (tensor.blocked && !shape.empty()) {
    const auto layout = describe_tensor(tensor).reshape({shape.begin(), shape.end()}, /*allow_empty=*/true);
    if (layout) return view_in_layout(tensor, layout);
  }
  const Tensor copy = Tensor::empty(tensor.dtype, tensor.dims);
  is_reorder_profitable(tensor) ? reorder_tensor(copy, tensor) : copy_into(copy, tensor);
  return reshape_tensor(copy, shape);
}

FormatTag parse_format_tag(const std::string& name) {
  for (int tag = dnnl_a; tag < dnnl_format_tag_last; ++tag)
    if (name == dnnl_fmt_tag2str(static_cast<dnnl_format_tag_t>(tag))) return static_cast<FormatTag>(tag);
  fail("format must be a oneDNN format tag, such as 'acdb'; got '", name, "'");
}

// Attributes as for `make_shape_inference`. A blocked layout is preserved if possible, and otherwise reordered once.
KernelPtr make_onednn_reshape(const Attributes& attributes) {
  return make_function_kernel(Layout::any, Layout::dense, [dims = make_shape_inference(attributes)](Call& call) {
    call.output() = reshape_or_reorder(call.input(0), dims(call));
  });
}

// format: a oneDNN format tag, such as "acdb" or "aBcd8b". The logical shape is unchanged.
KernelPtr make_reorder(const Attributes& attributes) {
  const std::string name = attributes["format"].text();
  return make_function_kernel(Layout::any, Layout::any, [name, format = parse_format_tag(name)](Call& call) {
    Tensor input = call.input(0);
    if (!input.blocked && !input.is_compact()) input = copy_to_dense(input);
    const Descriptor layout({input.dims.begin(), input.dims.end()}, to_data_type(input.dtype), format, true);
    check(static_cast<bool>(layout), "format '", name, "' must have the rank of the input; got the shape ", input.dims);
    call.output() = input.size() ? allocate_in_layout(input.dtype, layout) : input;
    reorder_tensor(call.output(), input);
  });
}

const KernelFactory layout_factories[] = {{"onednn_reshape", make_onednn_reshape}, {"reorder", make_reorder}};

}  // namespace
}  // namespace opweld::onednn
