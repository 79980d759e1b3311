// Pooling. The output is channels-last, unless the input is dense and has long rows or few channels.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// MaxPool (float32, float64, uint8, int8) and AveragePool (float32). op, ONNX's attributes, and indexes
// for MaxPool's second output.
KernelPtr make_pool(const Attributes& attributes);
KernelPtr make_max_unpool(const Attributes& attributes);

// The mean of each channel of each image, as a dense [batch, channels] tensor.
// With `centers` of that shape, the mean of the squared distances from them.
Tensor compute_channel_means(const Tensor& x, const Tensor& centers = {});

// The same for `batch` images of `pixels` pixels with contiguous channels.
std::vector<float> compute_pixel_means(const float* x, int64_t pixel_stride, int64_t batch, int64_t pixels,
                                       int64_t channels, const float* centers = nullptr);

KernelPtr make_global_average_pool(const Attributes& attributes);

}  // namespace opweld
