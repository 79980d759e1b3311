// A channel Concat that leaves room for later ones. opweld_native.merges describes the attributes.
#include "ops/conv/window.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

void append_channels(Call& call, int64_t capacity, bool extends_input) {
  const Tensor& prefix = call.input(0);
  check(prefix.rank() == 4, "expected feature maps of rank 4; got the shape ", prefix.dims);
  const Dims& shape = prefix.dims;
  const Dims strides{shape[2] * shape[3] * capacity, 1, shape[3] * capacity, capacity};
  const bool is_in_place = extends_input && prefix.storage.use_count() == 1 && prefix.strides == strides;
  Tensor buffer = is_in_place ? prefix : allocate_channels_last(prefix.dtype, {shape[0], capacity, shape[2], shape[3]});
  buffer.dims[1] = capacity;
  int64_t channel_count = 0;
  for (const Tensor& input : call.inputs) {
    check(input.rank() == 4 && input.dims == Dims{shape[0], input.dims[1], shape[2], shape[3]}, "the shapes ", shape,
          " and ", input.dims, " must be equal except on axis 1");
    check(channel_count + input.dims[1] <= capacity, "expected at most ", capacity, " channels; got ",
          channel_count + input.dims[1]);
    if (!is_in_place || &input != &prefix) copy_into(buffer.sliced(1, channel_count, input.dims[1]), input);
    channel_count += input.dims[1];
  }
  call.output() = buffer.sliced(1, 0, channel_count);
}

KernelPtr make_append_channels(const Attributes& attributes) {
  const int64_t capacity = attributes["capacity"].integer();
  const bool extends_input = attributes["extends_input"].integer();
  return make_function_kernel(Layout::strided, Layout::strided,
                              [=](Call& call) { append_channels(call, capacity, extends_input); });
}

const KernelFactory factory("append_channels", make_append_channels);

}  // namespace
}  // namespace opweld
