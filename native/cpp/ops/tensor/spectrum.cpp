#include "ops/tensor/spectrum.h"

#include "runtime/copy.h"

namespace opweld {

KernelPtr make_stft(const Attributes& attributes) {
  const int64_t frame_length = attributes["length"].integer();
  return make_function_kernel(Layout::dense, Layout::dense, [=, transform = attributes["kernel"].kernel()](Call& call) {
    Tensor frames = call.input(0);
    check(frames.rank() == 2 || (frames.rank() == 3 && frames.dims[2] == 1),
          "signal must have shape [batch, samples] or [batch, samples, 1]; got ", frames.dims);
    check(call.input(1).size() == 1, "frame_step must have 1 element; got shape ", call.input(1).dims);
    const int64_t sample_count = frames.dims[1], frame_step = call.input(1).to_integers()[0];
    check(frame_step > 0, "frame_step must be positive; got ", frame_step);
    check(sample_count >= frame_length, "signal must have at least frame_length=", frame_length, " samples; got ",
          sample_count);
    frames.dims = {frames.dims[0], (sample_count - frame_length) / frame_step + 1, frame_length};
    frames.strides = {sample_count, std::min(frame_step, sample_count), 1};
    Call transform_call{{frames}, {Tensor()}};
    invoke_kernel(*transform, transform_call);
    call.output() =
        reshape_tensor(transform_call.output(), frames.dims.slice(0, 2) + Dims{transform_call.output().dim(-1) / 2, 2});
  });
}

static const KernelFactory stft("stft", make_stft);

}  // namespace opweld
