/* The interface between opweld's executor and a kernel from another package. It is plain C, and nothing is linked:
 * a plugin keeps a copy of this file, and hands over an opweld_kernel in a Python capsule.
 * SPDX-License-Identifier: Apache-2.0 */
#ifndef OPWELD_KERNEL_H
#define OPWELD_KERNEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Versions only add fields at the ends of structs, so a kernel built with an earlier one keeps working. */
#define OPWELD_ABI_VERSION 2
#define OPWELD_CAPSULE_NAME "opweld_kernel"

/* Element types, numbered as in ONNX. */
enum {
  OPWELD_OMITTED = 0, /* an optional input that is left out */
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

/* Read-only. Dense, in row-major order, unless the kernel takes it strided.
 * `size` is the number of elements, and may be 0. */
typedef struct opweld_tensor {
  int32_t dtype;
  int32_t rank;
  const int64_t* dims;
  int64_t size;
  const void* data;
} opweld_tensor;

/* One run of one step. Call its functions from the thread that `run` was called on, and not in a parallel loop.
 * Where one of them fails, the executor has noted why: just return OPWELD_FAILED. */
typedef struct opweld_call opweld_call;
struct opweld_call {
  int32_t input_count;
  int32_t output_count;
  const opweld_tensor* inputs;

  /* Makes an output, and returns its uninitialized elements, or NULL on failure. Every output must be made. */
  void* (*new_output)(opweld_call* call, int32_t index, int32_t dtype, int32_t rank, const int64_t* dims);
  /* Uninitialized memory, aligned to 64 bytes, that lasts until `run` returns; or NULL on failure. */
  void* (*scratch)(opweld_call* call, size_t bytes);
  /* Calls body(context, begin, end) on the session's threads, over shares of [0, count), and waits for them.
   * `work` is about the number of elements that the whole loop reads and writes: little work stays on one thread. */
  int (*parallel_for)(opweld_call* call, int64_t count, int64_t work,
                      void (*body)(void* context, int64_t begin, int64_t end), void* context);
  /* Says why the inputs cannot be computed on. Copies the message, and returns OPWELD_FAILED. */
  int (*fail)(opweld_call* call, const char* message);

  /* Since version 2. */

  /* For each input, the distance in elements along each axis. In a strided input it may be zero or negative.
   * That of an axis with one element means nothing. */
  const int64_t* const* strides;
  /* The best OPWELD_ISA_ that the CPU has and ONEDNN_MAX_CPU_ISA allows. */
  int32_t instruction_set;
  /* The session's number of threads. */
  int32_t thread_count;
  /* Like parallel_for, for tasks of uneven cost: calls body(context, task, thread) for each task in [0, count).
   * `thread` is below thread_count, and no two calls at the same time have the same one. */
  int (*parallel_tasks)(opweld_call* call, int64_t count, int64_t work,
                        void (*body)(void* context, int64_t task, int32_t thread), void* context);

  /* Only for a kernel that sets onednn_major; opweld_onednn.hpp wraps these. */
  void* onednn_engine; /* a dnnl_engine_t, the same for the life of the process */
  void* onednn_stream; /* a dnnl_stream_t, for this call alone */
  /* The threads that oneDNN has in this call. Run only primitives that were made when it had as many. */
  int32_t onednn_threads;
};

/* What the capsule points to. The executor holds the capsule, so free `state` in the capsule's destructor. */
typedef struct opweld_kernel {
  uint32_t abi_version; /* OPWELD_ABI_VERSION; the first field in every version */
  const void* state;
  /* Runs without the GIL, on any shapes, from any number of threads at once. Lets no exception out. */
  int (*run)(const void* state, opweld_call* call);

  /* Since version 2. Zero is the default of each. */

  /* Bit i is set if `run` reads input i with any strides, which saves a copy. Bit 63 stands for all later ones too. */
  uint64_t strided_inputs;
  /* DNNL_VERSION_MAJOR if `run` calls oneDNN. Such a kernel must never take the GIL. */
  int32_t onednn_major;
} opweld_kernel;

#ifdef __cplusplus
}
#endif

#endif
