/* The interface between opweld's executor and a kernel from another package. It is plain C, and nothing is linked:
 * a plugin keeps a copy of this file, and passes an opweld_kernel in a Python capsule.
 * SPDX-License-Identifier: Apache-2.0 */
#ifndef OPWELD_KERNEL_H
#define OPWELD_KERNEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Versions only add fields at the ends of structs, so a kernel built with an earlier one keeps working. */
#define OPWELD_ABI_VERSION 3
#define OPWELD_CAPSULE_NAME "opweld_kernel"
/* The capsule of opweld_native.pack_matrix, which points to an opweld_packed_matrix and owns it. */
#define OPWELD_PACKED_MATRIX_CAPSULE_NAME "opweld_packed_matrix"

/* Element types, numbered as in ONNX. */
enum {
  OPWELD_OMITTED = 0, /* an omitted optional input */
  OPWELD_FLOAT32 = 1,
  OPWELD_UINT8 = 2,
  OPWELD_INT8 = 3,
  OPWELD_UINT16 = 4,
  OPWELD_INT16 = 5,
  OPWELD_INT32 = 6,
  OPWELD_INT64 = 7,
  OPWELD_BOOL = 9,
  OPWELD_FLOAT16 = 10,
  OPWELD_FLOAT64 = 11,
  OPWELD_UINT32 = 12,
  OPWELD_UINT64 = 13,
  OPWELD_BFLOAT16 = 16
};

enum { OPWELD_OK = 0, OPWELD_FAILED = 1 };

/* The vector instructions that a kernel may use. AVX2 includes FMA and F16C; AVX512 is F, BW, DQ and VL. */
enum { OPWELD_ISA_BASELINE = 0, OPWELD_ISA_AVX2 = 1, OPWELD_ISA_AVX512 = 2 };

/* Read-only. Dense, in row-major order, unless its bit in strided_inputs is set.
 * `size` is the number of elements, and may be 0. */
typedef struct opweld_tensor {
  int32_t dtype;
  int32_t rank;
  const int64_t* dims;
  int64_t size;
  const void* data;
} opweld_tensor;

/* Float32 weights of shape [k, columns] and an optional bias, packed for opweld's GEMM. Immutable. */
typedef struct opweld_packed_matrix opweld_packed_matrix;

/* An element-wise operation on the result of a GEMM, as opweld.PostOp. */
typedef struct opweld_post_op {
  const char* kind; /* "relu", "add", "clip" and so on */
  float alpha;
  float beta;
  /* The second operand of a binary post-op is operand[row * row_stride + column * column_stride]. */
  const float* operand;
  int64_t row_stride;
  int64_t column_stride; /* 0 or 1 */
} opweld_post_op;

/* c = post_ops(a * weights + bias). Rows are contiguous, and the strides between them are in elements.
 * `c` overlaps neither `a` nor a post-op's operand. */
typedef struct opweld_gemm_args {
  int64_t rows;
  const float* a; /* [rows, k] */
  int64_t a_stride;
  float* c; /* [rows, columns] */
  int64_t c_stride;
  const opweld_post_op* post_ops;
  int32_t post_op_count;
} opweld_gemm_args;

/* One run of one step. Call its functions, except `multiply`, from the thread of `run` and outside parallel loops.
 * If one of them fails, the executor has recorded the error: return OPWELD_FAILED. */
typedef struct opweld_call opweld_call;
struct opweld_call {
  int32_t input_count;
  int32_t output_count;
  const opweld_tensor* inputs;

  /* Allocates an output, and returns its uninitialized elements, or NULL on failure. Required for every output. */
  void* (*new_output)(opweld_call* call, int32_t index, int32_t dtype, int32_t rank, const int64_t* dims);
  /* Uninitialized memory, aligned to 64 bytes, that is valid until `run` returns; or NULL on failure. */
  void* (*scratch)(opweld_call* call, size_t bytes);
  /* Calls body(context, begin, end) on the session's threads, over chunks of [0, count), and waits for them.
   * `work` estimates the elements that the whole loop reads and writes, and determines the thread count. */
  int (*parallel_for)(opweld_call* call, int64_t count, int64_t work,
                      void (*body)(void* context, int64_t begin, int64_t end), void* context);
  /* Reports invalid inputs. Copies the message, and returns OPWELD_FAILED. */
  int (*fail)(opweld_call* call, const char* message);

  /* Since version 2. */

  /* For each input, the stride of each axis, in elements. In a strided input it may be zero or negative.
   * The stride of an axis of size 1 is unspecified. */
  const int64_t* const* strides;
  /* The best OPWELD_ISA_ that the CPU has and ONEDNN_MAX_CPU_ISA allows. */
  int32_t instruction_set;
  /* The session's number of threads. */
  int32_t thread_count;
  /* Like parallel_for, for tasks of uneven cost: calls body(context, task, thread) for each task in [0, count).
   * `thread` is below thread_count, and unique among concurrent calls. */
  int (*parallel_tasks)(opweld_call* call, int64_t count, int64_t work,
                        void (*body)(void* context, int64_t task, int32_t thread), void* context);

  /* Only for a kernel that sets onednn_major; opweld_onednn.hpp wraps these. */
  void* onednn_engine; /* a dnnl_engine_t, the same for the life of the process */
  void* onednn_stream; /* a dnnl_stream_t, for this call alone */
  /* oneDNN's thread count in this call. Run only primitives that were created with the same count. */
  int32_t onednn_threads;

  /* Since version 3. */

  /* Packs weights[row * k_stride + column * column_stride] that vary between requests. `bias` is [columns] or NULL.
   * The result is valid until `run` returns, or NULL on failure. opweld_native.pack_matrix packs constants once. */
  const opweld_packed_matrix* (*pack_matrix)(opweld_call* call, int64_t k, int64_t columns, const float* weights,
                                             int64_t k_stride, int64_t column_stride, const float* bias);
  /* Runs a GEMM on the session's threads, or on the calling thread in the body of a parallel loop.
   * If it fails in such a body, the loop returns OPWELD_FAILED too. */
  int (*multiply)(opweld_call* call, const opweld_packed_matrix* matrix, const opweld_gemm_args* args);
  /* Returns the elements of an [N, C, ...] input, dense in the order [N, ..., C], or NULL on failure. It copies only
   * an input with another layout, so set the input's bit in strided_inputs. Below rank 3 the order is row-major. */
  const void* (*get_channels_last_input)(opweld_call* call, int32_t index);
  /* Like new_output, with `dims` as [N, C, ...], but the elements are in the order [N, ..., C]. */
  void* (*new_channels_last_output)(opweld_call* call, int32_t index, int32_t dtype, int32_t rank, const int64_t* dims);
};

/* What the capsule points to. The executor retains the capsule, so free `state` in the capsule's destructor. */
typedef struct opweld_kernel {
  uint32_t abi_version; /* OPWELD_ABI_VERSION; the first field in every version */
  const void* state;
  /* Runs without the GIL, on any shapes, from any number of threads at once. Must not throw. */
  int (*run)(const void* state, opweld_call* call);

  /* Since version 2. Zero is the default of each. */

  /* Bit i is set if `run` reads input i with any strides, which saves a copy. Bit 63 also covers all later inputs. */
  uint64_t strided_inputs;
  /* DNNL_VERSION_MAJOR if `run` calls oneDNN. Such a kernel must never take the GIL. */
  int32_t onednn_major;
} opweld_kernel;

#ifdef __cplusplus
}
#endif

#endif
