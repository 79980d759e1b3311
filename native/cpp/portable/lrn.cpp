// Local response normalization. A separate module that uses only opweld_kernel.h, as an outside plugin does.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <string>

#include "opweld_kernel.h"

namespace {

struct Lrn {
  opweld_kernel kernel;
  int64_t size;
  float alpha, beta, bias;
};

struct LrnArgs {
  const Lrn& lrn;
  const float* x;
  float* y;
  int64_t channels, pixels;
};

void normalize_planes(void* context, int64_t begin, int64_t end) {
  const auto& [lrn, x, y, channels, pixels] = *static_cast<const LrnArgs*>(context);
  const float scale = lrn.alpha / lrn.size, bias = lrn.bias;
  for (int64_t plane = begin; plane < end; ++plane) {
    const int64_t channel = plane % channels;
    const int64_t first = plane - std::min(channel, (lrn.size - 1) / 2);
    const int64_t last = plane + std::min(channels - 1 - channel, lrn.size / 2);
    const float* input = x + plane * pixels;
    float* output = y + plane * pixels;
    std::fill_n(output, pixels, 0.0f);
    for (const float* neighbor = x + first * pixels; neighbor <= x + last * pixels; neighbor += pixels)
      for (int64_t i = 0; i < pixels; ++i) output[i] += neighbor[i] * neighbor[i];
    for (int64_t i = 0; i < pixels; ++i) output[i] = bias + scale * output[i];
    if (lrn.beta == 0.75f)  // the default, for which square roots replace pow and vectorize
      for (int64_t i = 0; i < pixels; ++i)
        output[i] = input[i] / (std::sqrt(output[i]) * std::sqrt(std::sqrt(output[i])));
    else
      for (int64_t i = 0; i < pixels; ++i) output[i] = input[i] * std::pow(output[i], -lrn.beta);
  }
}

int run_lrn(const void* state, opweld_call* call) {
  const opweld_tensor& x = call->inputs[0];
  if (x.dtype != OPWELD_FLOAT32 || x.rank < 2) {
    const std::string actual = "dtype " + std::to_string(x.dtype) + " and rank " + std::to_string(x.rank);
    return call->fail(call, ("X must be float32 (dtype 1) of rank 2 or more; got " + actual).c_str());
  }
  void* y = call->new_output(call, 0, OPWELD_FLOAT32, x.rank, x.dims);
  if (!y) return OPWELD_FAILED;
  if (x.size == 0) return OPWELD_OK;
  const int64_t planes = x.dims[0] * x.dims[1];
  LrnArgs args{*static_cast<const Lrn*>(state), static_cast<const float*>(x.data), static_cast<float*>(y), x.dims[1],
               x.size / planes};
  return call->parallel_for(call, planes, x.size * 8, normalize_planes, &args);
}

pybind11::capsule make_kernel(int64_t size, float alpha, float beta, float bias) {
  auto lrn = std::make_unique<Lrn>(Lrn{{}, size, alpha, beta, bias});
  lrn->kernel = {OPWELD_ABI_VERSION, lrn.get(), run_lrn};
  return {lrn.release(), OPWELD_CAPSULE_NAME, [](void* pointer) { delete static_cast<Lrn*>(pointer); }};
}

}  // namespace

PYBIND11_MODULE(_lrn, module) { module.def("make_kernel", make_kernel); }
