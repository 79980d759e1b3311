/* A kernel that uses every function of its version of the interface. The headers beside it are never edited. */
#include "opweld_kernel.h"

typedef struct {
  const float* x;
  float* y;
  int64_t columns, row_stride, column_stride;
} NegateArgs;

static void negate_rows(void* context, int64_t begin, int64_t end) {
  const NegateArgs* args = context;
  for (int64_t row = begin; row < end; ++row)
    for (int64_t column = 0; column < args->columns; ++column)
      args->y[row * args->columns + column] = -args->x[row * args->row_stride + column * args->column_stride];
}

#if OPWELD_ABI_VERSION >= 2
static void negate_row(void* context, int64_t row, int32_t thread) { negate_rows(context, row, row + 1); }
#endif

static int run_kernel(const void* state, opweld_call* call) {
  const opweld_tensor* x = call->inputs;
  if (x->size == 0) return call->fail(call, "x must not be empty");
  NegateArgs* args = call->scratch(call, sizeof(NegateArgs));
  float* y = call->new_output(call, 0, OPWELD_FLOAT32, x->rank, x->dims);
  if (!args || !y) return OPWELD_FAILED;
#if OPWELD_ABI_VERSION >= 2
  *args = (NegateArgs){x->data, y, x->dims[1], call->strides[0][0], call->strides[0][1]};
  return call->parallel_tasks(call, x->dims[0], 1 << 30, negate_row, args);
#else
  *args = (NegateArgs){x->data, y, x->dims[1], x->dims[1], 1};
  return call->parallel_for(call, x->dims[0], 1 << 30, negate_rows, args);
#endif
}

/* The host must not read the nonzero words after the struct. */
const struct {
  opweld_kernel kernel;
  int64_t guard_words[4];
} exported_kernel = {{OPWELD_ABI_VERSION, NULL, run_kernel,
#if OPWELD_ABI_VERSION >= 2
                      1
#endif
                     },
                     {-1, -1, -1, -1}};
