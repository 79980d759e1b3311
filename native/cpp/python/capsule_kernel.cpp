#include "python/capsule_kernel.h"

#include <pybind11/stl.h>

#include <atomic>
#include <cstring>

#include "onednn/onednn.h"
#include "ops/conv/window.h"
#include "opweld_kernel.h"
#include "python/arrays.h"
#include "python/capsule_gemm.h"
#include "python/contract.h"
#include "python/expected_output.h"
#include "python/gil.h"
#include "runtime/copy.h"
#include "runtime/kernel.h"
#include "runtime/parallel.h"
#include "runtime/request.h"
#include "ukernels/isa.h"

namespace opweld {
namespace {

constexpr std::pair<int32_t, DType> kTypeCodes[] = {
    {OPWELD_FLOAT32, DType::f32},  {OPWELD_INT64, DType::i64},    {OPWELD_INT32, DType::i32},
    {OPWELD_UINT8, DType::u8},     {OPWELD_INT8, DType::i8},      {OPWELD_UINT16, DType::u16},
    {OPWELD_INT16, DType::i16},    {OPWELD_BOOL, DType::boolean}, {OPWELD_FLOAT16, DType::f16},
    {OPWELD_FLOAT64, DType::f64},  {OPWELD_UINT32, DType::u32},   {OPWELD_UINT64, DType::u64},
    {OPWELD_BFLOAT16, DType::bf16}};

int32_t to_type_code(DType dtype) {
  for (const auto& [code, entry] : kTypeCodes)
    if (entry == dtype) return code;
  return OPWELD_OMITTED;
}

DType from_type_code(int32_t code) {
  for (const auto& [entry, dtype] : kTypeCodes)
    if (entry == code) return dtype;
  return DType::none;
}

// The host side of opweld_call. No exception may unwind through the kernel, so the first one is stored in error_.
class HostCall : public opweld_call {
 public:
  HostCall(Call& call, const std::vector<ExpectedOutput>& expected) : opweld_call{}, call_(call), expected_(expected) {
    tensors_.reserve(call.inputs.size());
    strides_.reserve(call.inputs.size());
    for (const Tensor& x : call.inputs) {
      tensors_.push_back({to_type_code(x.dtype), x.rank(), x.dims.begin(), x ? x.size() : 0, x.bytes});
      strides_.push_back(x.strides.begin());
    }
    strides = strides_.data();
    instruction_set = active_isa() == Isa::avx512 ? OPWELD_ISA_AVX512
                      : active_isa() == Isa::avx2 ? OPWELD_ISA_AVX2
                                                  : OPWELD_ISA_BASELINE;
    thread_count = Request::get_current()->session_thread_count();
    input_count = tensors_.size();
    output_count = call.outputs.size();
    inputs = tensors_.data();
    new_output = [](opweld_call* self, int32_t index, int32_t dtype, int32_t rank, const int64_t* dims) {
      return call_guarded(self, [&](HostCall& host) { return host.make_output(index, dtype, rank, dims, false); });
    };
    new_channels_last_output = [](opweld_call* self, int32_t index, int32_t dtype, int32_t rank, const int64_t* dims) {
      return call_guarded(self, [&](HostCall& host) { return host.make_output(index, dtype, rank, dims, true); });
    };
    get_channels_last_input = [](opweld_call* self, int32_t index) -> const void* {
      return call_guarded(self, [&](HostCall& host) { return host.convert_input_to_channels_last(index); });
    };
    pack_matrix = [](opweld_call* self, int64_t k, int64_t columns, const float* weights, int64_t k_stride,
                     int64_t column_stride, const float* bias) {
      return static_cast<const opweld_packed_matrix*>(call_guarded(self, [&](HostCall& host) {
        return host.pack_request_matrix({k, columns}, {k_stride, column_stride}, weights, bias);
      }));
    };
    multiply = [](opweld_call* self, const opweld_packed_matrix* matrix, const opweld_gemm_args* args) -> int {
      return call_with_status(self,
                              [&] { run_capsule_gemm(matrix, args, !static_cast<HostCall*>(self)->is_in_loop_); });
    };
    scratch = [](opweld_call* self, size_t bytes) {
      return call_guarded(
          self, [&](HostCall& host) { return host.temporaries_.emplace_back(allocate(bytes ? bytes : 1)).get(); });
    };
    parallel_for = [](opweld_call* self, int64_t count, int64_t work, void (*body)(void*, int64_t, int64_t),
                      void* context) -> int {
      return run_loop(self, [&] {
        opweld::parallel_for(count, work, [&](int64_t begin, int64_t end) { body(context, begin, end); });
      });
    };
    parallel_tasks = [](opweld_call* self, int64_t count, int64_t work, void (*body)(void*, int64_t, int32_t),
                        void* context) -> int {
      return run_loop(self, [&] {
        opweld::parallel_tasks(count, work, [&](int64_t task, int thread) { body(context, task, thread); });
      });
    };
    fail = [](opweld_call* self, const char* message) -> int {
      return call_with_status(self,
                              [&] { throw Error(message ? message : "the kernel called fail with a null message"); });
    };
  }

  void run(const opweld_kernel& kernel) {
    int status = OPWELD_FAILED;
    try {
      status = kernel.onednn_major ? run_with_onednn(kernel) : run_without_onednn(kernel);
    } catch (const std::bad_alloc&) {
      throw Error("out of memory: the kernel threw std::bad_alloc");
    } catch (const std::exception& error) {
      check_contract(false, "threw an exception: ", error.what());
    } catch (...) {
      check_contract(false, "threw an exception");
    }
    if (error_) std::rethrow_exception(error_);
    check_contract(status == OPWELD_OK, "failed without a message: returned ", status, " and did not call fail");
    for (int index = 0; index < output_count; ++index)
      check_contract(bool(call_.outputs[index]), "made no output ", index, "; expected ", output_count, " outputs");
  }

 private:
  int run_without_onednn(const opweld_kernel& kernel) {
    const ForkUnlock fork_unlock;  // it may take the GIL, as one made with ctypes does
    return kernel.run(kernel.state, this);
  }

  int run_with_onednn(const opweld_kernel& kernel) {
    const OneDnnThreads threads(INT64_MAX);
    onednn_threads = threads.size();
    std::tie(onednn_engine, onednn_stream) = onednn::engine_and_stream();
    return kernel.run(kernel.state, this);
  }

  template <class Function>
  static int run_loop(opweld_call* self, const Function& loop) noexcept {
    HostCall& host = *static_cast<HostCall*>(self);
    host.is_in_loop_ = true;
    call_with_status(self, loop);
    host.is_in_loop_ = false;
    return host.has_error_ ? OPWELD_FAILED : OPWELD_OK;  // also if `multiply` failed in the loop's body
  }

  template <class Function>
  static int call_with_status(opweld_call* self, const Function& function) noexcept {
    return call_guarded(self,
                        [&](HostCall& host) {
                          function();
                          return &host;
                        })
               ? OPWELD_OK
               : OPWELD_FAILED;
  }

  template <class Function>
  static void* call_guarded(opweld_call* self, const Function& function) noexcept {
    HostCall& host = *static_cast<HostCall*>(self);
    try {
      return function(host);
    } catch (...) {
      if (!host.has_error_.exchange(true)) host.error_ = std::current_exception();
      return nullptr;
    }
  }

  // An empty tensor may have no address, but NULL would mean failure.
  void* get_non_null_data(const Tensor& tensor) { return tensor.bytes ? static_cast<void*>(tensor.bytes) : this; }

  void* convert_input_to_channels_last(int index) {
    check_contract(index >= 0 && call_.has(index), "called get_channels_last_input with index ", index,
                   "; expected an index below ", input_count, " of an input that is not omitted");
    const Tensor& x = call_.inputs[index];
    const Tensor dense = to_dense(x.rank() < 3 ? x : x.transposed(get_channels_last_order(x.rank())));
    temporaries_.push_back(dense.storage);
    return get_non_null_data(dense);
  }

  opweld_packed_matrix* pack_request_matrix(const Dims& shape, const Dims& weight_strides, const float* weights,
                                            const float* bias) {
    check_contract(shape[0] >= 0 && shape[1] >= 0, "called pack_matrix with the shape ", shape,
                   "; expected sizes of 0 or more");
    check_contract(weights || shape.product() == 0, "called pack_matrix with null weights of shape ", shape);
    const auto view_floats = [](const float* data, const Dims& dims, const Dims& element_strides) {
      return Tensor{DType::f32, dims, element_strides, reinterpret_cast<char*>(const_cast<float*>(data))};
    };
    const auto matrix =
        std::make_shared<opweld_packed_matrix>(view_floats(weights, shape, weight_strides),
                                               bias ? view_floats(bias, {shape[1]}, {1}) : Tensor(), Lifetime::request);
    temporaries_.push_back(matrix);
    return matrix.get();
  }

  void* make_output(int index, int32_t code, int rank, const int64_t* sizes, bool is_channels_last) {
    check_contract(index >= 0 && index < output_count, "called new_output with index ", index,
                   "; expected an index below ", output_count);
    check_contract(!call_.outputs[index], "called new_output twice with index ", index);
    check_contract(rank >= 0 && rank <= Dims::kMaxRank && (sizes || !rank), "called new_output with rank ", rank,
                   "; expected non-null dims of rank 0 to ", Dims::kMaxRank);
    const DType dtype = from_type_code(code);
    check_contract(dtype != DType::none, "called new_output with the unknown dtype ", code,
                   "; expected a type code of opweld_kernel.h");
    const Dims dims(sizes, sizes + rank);
    check_contract(std::all_of(dims.begin(), dims.end(), [](int64_t size) { return size >= 0; }), "gave output ", index,
                   " the shape ", dims, "; expected sizes of 0 or more");
    const auto& [type, shape] = expected_.at(index);
    check_contract(!type || *type == get_dtype_name(dtype), "gave output ", index, " the dtype ", dtype, "; expected ",
                   type.value_or(""));
    if (shape) {
      check_contract(shape->size() == size_t(rank), "gave output ", index, " the shape ", dims, "; expected rank ",
                     shape->size());
      for (int axis = 0; axis < rank; ++axis)
        if (const auto size = resolve_expected_size(
                (*shape)[axis], [&](int input, int input_axis) { return call_.input(input).dim(input_axis); }))
          check_contract(dims[axis] == *size, "gave output ", index, " the shape ", dims, "; expected size ", *size,
                         " on axis ", axis);
    }
    call_.outputs[index] =
        is_channels_last && rank >= 3 ? allocate_channels_last(dtype, dims) : Tensor::empty(dtype, dims);
    return get_non_null_data(call_.outputs[index]);
  }

  Call& call_;
  const std::vector<ExpectedOutput>& expected_;
  std::vector<opweld_tensor> tensors_;
  std::vector<const int64_t*> strides_;
  std::vector<std::shared_ptr<void>> temporaries_;  // released when `run` returns
  std::exception_ptr error_;
  std::atomic<bool> has_error_ = false;
  bool is_in_loop_ = false;
};

class CapsuleKernel : public Kernel {
 public:
  // `raise_plugin_error(problem)` raises the error that names the plugin.
  CapsuleKernel(const py::capsule& capsule, std::vector<ExpectedOutput> expected, py::object raise_plugin_error)
      : capsule_(retain_object(capsule)),
        raise_plugin_error_(retain_object(std::move(raise_plugin_error))),
        expected_(std::move(expected)) {
    if (!capsule.name() || std::strcmp(capsule.name(), OPWELD_CAPSULE_NAME))
      (*raise_plugin_error_)("is in a capsule that is not named " OPWELD_CAPSULE_NAME);
    // Only the first field may be read before the version is known.
    const uint32_t version = *capsule.get_pointer<uint32_t>();
    if (version < 1 || version > OPWELD_ABI_VERSION)
      (*raise_plugin_error_)(py::str("was built for version {} of opweld_kernel.h, and this opweld has version {}")
                                 .format(version, OPWELD_ABI_VERSION));
    std::memcpy(&kernel_, capsule.get_pointer(),
                version == 1 ? offsetof(opweld_kernel, strided_inputs) : sizeof kernel_);
    if (!kernel_.run) (*raise_plugin_error_)("has a null opweld_kernel.run; expected a function");
    if (const auto onednn = onednn::version();
        kernel_.onednn_major && (!onednn || (*onednn)[0] != kernel_.onednn_major))
      (*raise_plugin_error_)(
          py::str("was built for oneDNN {}, which this opweld does not have").format(kernel_.onednn_major));
  }

  Layout accepts(int input) const override {
    return kernel_.strided_inputs >> std::min(input, 63) & 1 ? Layout::strided : Layout::dense;
  }

  void run(Call& call) const override {
    try {
      HostCall(call, expected_).run(kernel_);
    } catch (const ContractViolation& violation) {
      const GilLock gil_lock;
      try {
        (*raise_plugin_error_)(py::bytes(violation.what()).attr("decode")("utf-8", "replace"));
      } catch (py::error_already_set& error) {
        throw PythonException{std::move(error)};
      }
    }
  }

 private:
  std::shared_ptr<py::object> capsule_, raise_plugin_error_;
  std::vector<ExpectedOutput> expected_;
  opweld_kernel kernel_{};
};

}  // namespace

void bind_capsule_kernels(py::module_& module) {
  module.def("kernel_from_capsule",
             [](const py::capsule& capsule, std::vector<ExpectedOutput> expected,
                py::object raise_plugin_error) -> std::shared_ptr<Kernel> {
               return std::make_shared<CapsuleKernel>(capsule, std::move(expected), std::move(raise_plugin_error));
             });
}

}  // namespace opweld
