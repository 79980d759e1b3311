// Weights that are packed once, in any format, and the blocked-matmul driver.
#pragma once

#include "gemm/epilogue.h"
#include "gemm/format.h"
#include "runtime/parallel.h"

namespace opweld {

// c = epilogue(a * weights + bias)
struct MatmulArgs {
  int64_t rows;
  const void* a;
  int64_t a_stride;
  float* c;
  int64_t c_stride;
  Epilogue epilogue = {};
  // With a gate, the weights have two groups, and c = epilogue(gate(first group) * second group).
  const Epilogue* gate = nullptr;
  const int64_t *row_offsets = nullptr, *k_offsets = nullptr;  // for an indirect GEMM: see simd::GemmArgs
  int64_t group_stride = 0;                                    // between the groups' parts of `a`
  int64_t first_row = 0;                                       // of c in the whole result, for the epilogue
  const GemmUkernel* ukernel = nullptr;  // replaces the format's: a closure over parameters that vary per call
  int c_element_size = sizeof(float);
};

class PackedMatrix {
 public:
  struct Shape {
    int64_t k, columns;
    int64_t groups = 1;        // equal parts of the columns; no panel spans two
    int64_t segment_size = 0;  // if positive, of equal parts of K; no block spans two
  };
  struct Panel {
    int64_t group;
    Range columns;
    int64_t width;   // the column count, rounded up to whole vectors
    int64_t offset;  // in bytes
  };

  // Allocates the weights, which `pack` or for_each_block then fills. `bias` is optional.
  PackedMatrix(Format format, Shape shape, const Tensor& bias = {}, Lifetime lifetime = Lifetime::session);
  // Packs in the float32 format.
  explicit PackedMatrix(const std::vector<Tensor>& parts, Lifetime lifetime = Lifetime::session);

  // Returns the shape of [k, columns] matrices that are concatenated along the columns.
  static Shape get_shape(const std::vector<Tensor>& parts, int64_t groups = 1);
  // Packs such matrices, with any strides, inside fill_or_restore.
  void pack(const std::vector<Tensor>& parts);
  // The same for a Format::pack_weights that has side effects or stores addresses.
  void pack_uncached(const std::vector<Tensor>& parts);
  // Calls `fill`, unless the cache of compiled sessions has the packed weights: see runtime/weight_journal.h.
  // They are read-only afterwards.
  void fill_or_restore(Callback<> fill);
  // Calls fill(target, panel, k_range) for every block of every panel, in parallel. Targets are aligned to 64 bytes if
  // all block sizes are multiples of 64.
  void for_each_block(Callback<char*, const Panel&, Range> fill);
  // The same, with the block's weights as Format::pack_weights receives them.
  void gather_blocks(const std::vector<Tensor>& parts, Callback<char*, const Panel&, Range, char*> visit);

  int64_t byte_count() const { return weights_.size(); }
  const Format& format() const { return format_; }
  int64_t k() const { return shape_.k; }
  int64_t columns() const { return shape_.columns; }
  int64_t groups() const { return shape_.groups; }
  const std::vector<Panel>& panels() const { return panels_; }
  const char* get_weights(const Panel& panel) const { return weights_.bytes + panel.offset; }
  const float* get_bias(const Panel& panel) const {
    return bias_ ? bias_.data<float>() + panel.columns.first : nullptr;
  }

  // Runs in parallel, unless called from a parallel region.
  void multiply(const MatmulArgs& args) const;
  // Computes a range of panels on the calling thread.
  void multiply_panels(const MatmulArgs& args, Range panels) const;
  // As `multiply`, for a whole result that aliases no post-op's operand. One row may use the GEMV, which rounds
  // differently if Format::fuses_post_ops is true.
  void multiply_or_gemv(const MatmulArgs& args) const;
  bool should_use_gemv(int64_t rows) const;

  // In the units of choose_thread_count.
  int64_t estimate_work(int64_t rows) const;

 private:
  struct Block {
    Range k_range;
    int64_t packed_row_offset;
  };
  // A task is one block of rows times one panel. Consecutive tasks share their rows.
  struct Tiling {
    int64_t row_blocks, row_alignment;
    Range panels;
    int64_t reversed_partitions = 0;  // if positive, the panels of each of that many partitions run in reverse order
  };
  struct Task {
    Range rows;
    const float* packed_rows;
    int64_t panel, next_panel;  // the next one is prefetched
  };

  int64_t get_mc() const;
  // Returns the number of rows whose multiplication takes as long as reading the weights.
  int64_t estimate_weight_read_rows() const;
  bool should_reverse_panels() const;
  simd::GemmArgs make_row_args(const MatmulArgs& args, Range rows, int64_t group, const Block& block) const;
  void pack_rows(const MatmulArgs& args, Range rows, float* packed_rows) const;
  // The driver's loops, from the outermost inwards.
  template <class GetNextTask>
  void run_tasks(const MatmulArgs& args, const Tiling& tiling, GetNextTask get_next_task) const;
  void run_task(const MatmulArgs& args, const Task& task) const;
  void run_k_blocks(const MatmulArgs& args, const Task& task, float* c, int64_t c_stride,
                    const Epilogue& epilogue) const;
  void accumulate_gemv(const void* row, const int64_t* panels, int count, float* const* targets) const;

  Format format_;
  Shape shape_;
  std::vector<Panel> panels_;
  std::vector<Block> blocks_;
  std::vector<int64_t> block_offsets_ = {0};  // in weights_, of each block of each panel, and of the end
  int64_t packed_row_stride_ = 0;             // 0 if rows are read in place
  Tensor weights_, bias_;
};

}  // namespace opweld
