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

#define OPWELD_ABI_VERSION 1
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

/* Dense, in row-major order, and read-only. `size` is the number of elements, and may be 0. */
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
};

/* What the capsule points to. The executor holds the capsule, so free `state` in the capsule's destructor. */
typedef struct opweld_kernel {
  uint32_t abi_version; /* OPWELD_ABI_VERSION; the first field in every version */
  const void* state;
  /* Runs without the GIL, on any shapes, from any number of threads at once. Lets no exception out. */
  int (*run)(const void* state, opweld_call* call);
} opweld_kernel;

#ifdef __cplusplus
}
#endif

#endif
