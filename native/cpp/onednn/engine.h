// Converts between tensors and oneDNN memory objects, and executes primitives.
#pragma once

#include <dnnl.hpp>
#include <unordered_map>

#include "runtime/request.h"
#include "runtime/tensor.h"

namespace opweld::onednn {

using Descriptor = dnnl::memory::desc;
using FormatTag = dnnl::memory::format_tag;
using Arguments = std::unordered_map<int, dnnl::memory>;

const dnnl::engine& get_engine();

dnnl::memory::data_type to_data_type(DType dtype);
Descriptor describe_tensor(const Tensor& tensor);
// Shares the tensor's buffer.
dnnl::memory wrap_tensor(const Tensor& tensor);

// The tensor is strided if strides can express `layout`, and otherwise blocked.
Tensor allocate_in_layout(DType dtype, const Descriptor& layout, Lifetime lifetime = Lifetime::request);
Tensor view_in_layout(Tensor tensor, const Descriptor& layout);

void reorder_tensor(const Tensor& target, const Tensor& source);

// False for an empty descriptor and for oneDNN's reference implementations, which are very slow.
bool is_optimized(const dnnl::primitive_desc_base& primitive_desc);

// Advances to the first implementation that does not use BRGEMM kernels: the workaround for defects.h.
void skip_brgemm(dnnl::primitive_desc& primitive_desc);

// Selects a user-managed scratchpad. With oneDNN's own, two threads cannot execute one primitive concurrently.
dnnl::primitive_attr make_primitive_attr();

// Takes the scratchpad from the memory pool. The primitive must be created with make_primitive_attr(), and under a
// OneDnnThreads of the same size as the current one, because it partitions its work on creation.
void execute_primitive(const dnnl::primitive& primitive, Arguments arguments);

}  // namespace opweld::onednn
