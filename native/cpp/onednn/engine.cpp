#include "onednn/engine.h"

#include <cstring>

#include "onednn/onednn.h"
#include "runtime/cpu.h"

namespace opweld {

std::optional<bool> onednn::query_extension(Extension extension) {
  using Isa = dnnl::cpu_isa;
  constexpr Isa kIsas[] = {
      Isa::avx2, Isa::avx2_vnni, Isa::avx512_core, Isa::avx512_core_vnni, Isa::avx512_core_bf16, Isa::avx512_core_amx};
  const int required = static_cast<int>(kIsas[static_cast<int>(extension)]);
  return (static_cast<int>(dnnl::get_effective_cpu_isa()) & required) == required;
}

namespace onednn {
namespace {

struct OneDnnLayout : BlockedLayout {
  Descriptor descriptor;

  explicit OneDnnLayout(Descriptor descriptor) : descriptor(std::move(descriptor)) {}
  void copy(const Tensor& target, const Tensor& source) const override { reorder_tensor(target, source); }
};

dnnl::stream& get_stream() {
  thread_local dnnl::stream instance(get_engine());
  return instance;
}

}  // namespace

std::optional<std::array<int, 3>> version() {
  return {{dnnl::version()->major, dnnl::version()->minor, dnnl::version()->patch}};
}

std::pair<void*, void*> engine_and_stream() { return {get_engine().get(), get_stream().get()}; }

const dnnl::engine& get_engine() {
  static const auto* instance = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *instance;
}

dnnl::memory::data_type to_data_type(DType dtype) {
  using Type = dnnl::memory::data_type;
  switch (dtype) {
    case DType::f32: return Type::f32;
    case DType::f16: return Type::f16;
    case DType::bf16: return Type::bf16;
    case DType::i32: return Type::s32;
    case DType::i8: return Type::s8;
    case DType::u8: return Type::u8;
    default: fail("oneDNN requires float32, float16, bfloat16, int32, int8 or uint8; got ", dtype);
  }
}

Descriptor describe_tensor(const Tensor& tensor) {
  if (tensor.blocked) return static_cast<const OneDnnLayout&>(*tensor.blocked).descriptor;
  // oneDNN recognizes layouts by their strides, so an axis of size 1 needs the stride of a dense tensor.
  Dims strides = tensor.strides;
  const Dims order = tensor.is_dense() ? make_identity_order(tensor.rank()) : tensor.memory_order();
  int64_t dense_stride = 1;
  for (int index = order.size() - 1; index >= 0; --index) {
    const int axis = order[index];
    if (tensor.dims[axis] == 1) strides[axis] = dense_stride;
    dense_stride = strides[axis] * tensor.dims[axis];
  }
  return {{tensor.dims.begin(), tensor.dims.end()}, to_data_type(tensor.dtype), {strides.begin(), strides.end()}};
}

dnnl::memory wrap_tensor(const Tensor& tensor) { return {describe_tensor(tensor), get_engine(), tensor.bytes}; }

Tensor view_in_layout(Tensor tensor, const Descriptor& layout) {
  const auto dims = layout.get_dims(), strides = layout.get_strides();
  tensor.dims = Dims(dims.begin(), dims.end());
  const bool is_strided =
      layout.get_format_kind() == dnnl::memory::format_kind::blocked && layout.get_inner_nblks() == 0;
  tensor.strides = is_strided ? Dims(strides.begin(), strides.end()) : compute_dense_strides(tensor.dims);
  tensor.blocked = is_strided ? nullptr : std::make_shared<OneDnnLayout>(layout);
  return tensor;
}

Tensor allocate_in_layout(DType dtype, const Descriptor& layout, Lifetime lifetime) {
  return view_in_layout(Tensor::empty(dtype, {divide_up(layout.get_size(), get_element_size(dtype))}, lifetime),
                        layout);
}

bool is_optimized(const dnnl::primitive_desc_base& primitive_desc) {
  return primitive_desc && std::strncmp(primitive_desc.impl_info_str(), "ref", 3) != 0;
}

void skip_brgemm(dnnl::primitive_desc& primitive_desc) {
  // Their names start with brg or brdgmm.
  while (std::strncmp(primitive_desc.impl_info_str(), "br", 2) == 0)
    check(primitive_desc.next_impl(), "oneDNN has no alternative to its defective implementation ",
          primitive_desc.impl_info_str());
}

dnnl::primitive_attr make_primitive_attr() {
  dnnl::primitive_attr result;
  result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return result;
}

void execute_primitive(const dnnl::primitive& primitive, Arguments arguments) {
  const auto scratchpad_desc =
      dnnl_primitive_desc_query_md(primitive.get_primitive_desc(), dnnl_query_scratchpad_md, 0);
  std::shared_ptr<void> scratchpad;
  if (const auto byte_count = static_cast<int64_t>(dnnl_memory_desc_get_size(scratchpad_desc))) {
    scratchpad = allocate(byte_count);
    const Descriptor layout({byte_count}, dnnl::memory::data_type::u8, FormatTag::a);
    arguments.emplace(DNNL_ARG_SCRATCHPAD, dnnl::memory(layout, get_engine(), scratchpad.get()));
  }
  primitive.execute(get_stream(), arguments);
  get_stream().wait();
}

void reorder_tensor(const Tensor& target, const Tensor& source) {
  if (source.size() == 0) return;
  const OneDnnThreads threads(source.size());
  const dnnl::memory source_memory = wrap_tensor(source), target_memory = wrap_tensor(target);
  execute_primitive(dnnl::reorder(source_memory, target_memory, make_primitive_attr()),
                    {{DNNL_ARG_FROM, source_memory}, {DNNL_ARG_TO, target_memory}});
}

}  // namespace onednn
}  // namespace opweld
