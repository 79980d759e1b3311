#include <cmath>
#include <cstring>

#include "gemm/packed_matrix.h"
#include "ops/rnn/lookahead.h"
#include "ops/rnn/recurrent.h"
#include "ops/tensor/elementwise.h"
#include "runtime/copy.h"
#include "runtime/session_threads.h"
#include "ukernels/gemm.h"
#include "ukernels/quantize.h"

namespace opweld {
namespace {

using Kind = simd::MapKind;
using Activation = std::vector<simd::Map>;

// A strided matrix with in-place element-wise operations.
struct MatrixView {
  float* data;
  int64_t stride, rows, columns;

  MatrixView slice_columns(int64_t first, int64_t count) const { return {data + first, stride, rows, count}; }
  simd::Operand operand() const { return {data, stride, false}; }
  void set(const simd::Map& map, const simd::Operand& x, const simd::Operand& y) const {
    OPWELD_SIMD(map_tile)(map, data, stride, x, y, rows, columns);
  }
  void set(Kind kind, const MatrixView& x, const MatrixView& y) const { set({kind}, x.operand(), y.operand()); }
  void apply_activation(const Activation& activation, MatrixView x) const {
    for (const simd::Map& map : activation) {
      set(map, x.operand(), x.operand());
      x = *this;
    }
  }
  // *this = a @ weights + addend
  void set_matmul(const MatrixView& a, const PackedMatrix& weights, const simd::Operand& addend) const {
    const simd::PostOp add{{Kind::add}, addend};
    weights.multiply_or_gemv({rows, a.data, a.stride, data, stride, {&add, 1}});  // a thread has several rows
  }
};

// target = DequantizeLinear(DynamicQuantizeLinear(source))
void fake_quantize(const MatrixView& target, const MatrixView& source) {
  simd::Range range{};  // skips NaN elements, so that the other elements determine the range
  for (int64_t row = 0; row < source.rows; ++row)
    OPWELD_SIMD(update_range)(range, source.data + row * source.stride, source.columns);
  const float low = range.low, high = range.high;
  const float scale = low == high ? 1 : (high - low) / 255, zero = std::nearbyint(std::min(-low / scale, 255.0f));
  target.set({Kind::div}, source.operand(), {&scale, 0, true});
  for (const simd::Map map : {simd::Map{Kind::round}, {Kind::clip, -zero, 255 - zero}, {Kind::linear, scale, 0}})
    target.set(map, target.operand(), target.operand());
}

// One direction's weights. GRU's candidate weights are separate, because the reset gate is applied before them.
struct Weights {
  PackedMatrix input, gates, candidate;

  Weights(const Tensor& w, const Tensor& r, int64_t gate_rows, Lifetime lifetime)
      : input({w.transposed({1, 0})}, lifetime),
        gates({r.sliced(0, 0, gate_rows).transposed({1, 0})}, lifetime),
        candidate({r.sliced(0, gate_rows, r.dims[0] - gate_rows).transposed({1, 0})}, lifetime) {}
};

// The operands of one time step. It reads `h`, and writes the new hidden state to `next`.
struct TimeStep {
  const Weights& weights;
  const Activation* activations;
  const float *peepholes, *candidate_bias;
  MatrixView projected, gates, h, c, next;
};

class PackedRecurrent : public Kernel {
 public:
  explicit PackedRecurrent(const Attributes& attributes)
      : gate_count_(attributes["op"].text() == "LSTM"  ? 4
                    : attributes["op"].text() == "GRU" ? 3
                                                       : 1),
        directions_(attributes["direction"].text() == "bidirectional" ? 2 : 1),
        reverses_(attributes["direction"].text() == "reverse"),
        batch_first_(attributes.integer("layout", 0)),
        couples_gates_(attributes.integer("input_forget", 0)),
        linear_before_reset_(attributes.integer("linear_before_reset", 0)),
        quantizes_state_(attributes.integer("quantizes_state", 0)) {
    for (const Attribute& activation : attributes["activations"].list()) {
      activations_.emplace_back();
      for (const Attribute& map : activation.list()) activations_.back().push_back(parse_map(map.list()));
    }
    check(static_cast<int64_t>(activations_.size()) == directions_ * std::max(gate_count_ - 1, 1), "expected ",
          directions_ * std::max(gate_count_ - 1, 1), " activations; got ", activations_.size());
    if (attributes.has("weights"))
      weights_ =
          pack_weights(attributes["weights"].tensor(), attributes["recurrent_weights"].tensor(), Lifetime::session);
  }

  Layout accepts(int input) const override {
    return input == 0 || input == 5 || input == 6 ? Layout::strided : Layout::dense;
  }

  void run(Call& call) const override {
    const std::vector<Weights> runtime_weights =
        weights_.empty() ? pack_weights(call.input(1), call.input(2), Lifetime::request) : std::vector<Weights>();
    const std::vector<Weights>& weights = weights_.empty() ? runtime_weights : weights_;
    const int64_t hidden = weights[0].gates.k(), gate_size = gate_count_ * hidden;
    const Recurrence recurrence(call, batch_first_, directions_, weights[0].input.k(), hidden);
    check(!call.has(3) || call.input(3).dims == Dims{directions_, 2 * gate_size}, "B must have shape [", directions_,
          ", ", 2 * gate_size, "]; got ", call.optional(3).dims);
    check(!call.has(7) || call.input(7).dims == Dims{directions_, 3 * hidden}, "P must have shape [", directions_, ", ",
          3 * hidden, "]; got ", call.optional(7).dims);
    const std::vector<int64_t> lengths = call.has(4) ? call.input(4).to_integers() : std::vector<int64_t>();
    check(!call.has(4) || call.input(4).dims == Dims{recurrence.batch}, "sequence_lens must have shape [",
          recurrence.batch, "]; got ", call.optional(4).dims);
    for (int64_t length : lengths)
      check(length >= 0 && length <= recurrence.steps, "sequence_lens must be in [0, ", recurrence.steps, "]; got ",
            length);
    if (recurrence.y.size() > 0) run_directions(call, recurrence, weights, lengths);
    recurrence.set_outputs(call, batch_first_);
  }

 private:
  bool is_gru() const { return gate_count_ == 3; }

  void run_directions(const Call& call, const Recurrence& recurrence, const std::vector<Weights>& weights,
                      const std::vector<int64_t>& lengths) const {
    // Time steps after the longest sequence output zeros. One step always runs, to zero an empty sequence's state.
    const int64_t step_count =
        lengths.empty() ? recurrence.steps : std::max<int64_t>(*std::max_element(lengths.begin(), lengths.end()), 1);
    float* const y = recurrence.y.data<float>();
    std::fill(y + step_count * recurrence.y.strides[0], y + recurrence.y.size(), 0.0f);

    const Tensor projected =
        Tensor::empty(DType::f32, {directions_, step_count, recurrence.batch, gate_count_ * recurrence.hidden});
    const auto project_steps = [&](int direction, Range steps) {
      project_inputs(call, recurrence, weights[direction], direction, steps, projected);
    };
    // Splitting by sequence needs no barrier between time steps. A quantized state has one scale for all sequences.
    const int64_t work = projected.size() * recurrence.hidden / 16;
    const int thread_count = choose_session_thread_count(work);
    const int64_t tile_count = choose_tile_count(thread_count, directions_,
                                                 {quantizes_state_ ? 1 : divide_up(recurrence.batch, simd::kMaxMr)});
    const int64_t task_count = directions_ * tile_count;
    const bool has_idle_thread = task_count == 1 && thread_count > 1 &&
                                 choose_session_thread_count(weights[0].gates.estimate_work(recurrence.batch)) == 1;
    if (has_idle_thread && step_count >= 2 * Lookahead::kChunkSteps) {
      const auto project_ahead = [&](Range steps) { project_steps(0, steps); };
      Lookahead lookahead(step_count, reverses_, project_ahead);
      parallel_for(2, work, [&](int64_t task, int64_t) {
        task ? lookahead.prepare_all_chunks()
             : run_sequences(call, recurrence, weights[0], projected, lengths, 0, 0, recurrence.batch, &lookahead);
      });
      return;
    }
    for (int direction = 0; direction < directions_; ++direction) project_steps(direction, {0, step_count});
    parallel_tasks(task_count, work, [&](int64_t task, int) {
      const int64_t direction = task / tile_count;
      const Range sequences = Range{0, recurrence.batch}.part(task % tile_count, tile_count);
      run_sequences(call, recurrence, weights[direction], projected, lengths, direction, sequences.first,
                    sequences.size());
    });
  }

  std::vector<Weights> pack_weights(const Tensor& w, const Tensor& r, Lifetime lifetime) const {
    const int64_t hidden = r.dim(-1), gate_size = gate_count_ * hidden;
    check(r.dims == Dims{directions_, gate_size, hidden} && w.dims == Dims{directions_, gate_size, w.dim(-1)},
          "W and R must have shapes [", directions_, ", ", gate_size, ", input_size] and [", directions_, ", ",
          gate_size, ", ", hidden, "]; got ", w.dims, " and ", r.dims);
    std::vector<Weights> packed;
    for (int direction = 0; direction < directions_; ++direction) {
      const auto slice = [&](const Tensor& all) {
        return reshape_tensor(all.sliced(0, direction, 1), all.dims.slice(1, 3));
      };
      packed.emplace_back(slice(w), slice(r), is_gru() ? 2 * hidden : gate_size, lifetime);
    }
    return packed;
  }

  // Computes x @ W + bias for a range of time steps in one GEMM.
  void project_inputs(const Call& call, const Recurrence& recurrence, const Weights& weights, int direction,
                      Range steps, const Tensor& projected) const {
    const int64_t gate_size = gate_count_ * recurrence.hidden, first = steps.first * recurrence.batch;
    std::vector<float> bias(gate_size);
    if (call.has(3)) {
      const float* biases = call.input(3).data<float>() + direction * 2 * gate_size;
      std::copy_n(biases, gate_size, bias.begin());
      for (int64_t index = 0, end = weights.gates.columns(); index < end; ++index)
        bias[index] += biases[gate_size + index];
    }
    const simd::PostOp add_bias{{Kind::add}, {bias.data(), 0, false}};
    float* const result = projected.data<float>() + direction * projected.strides[0] + first * gate_size;
    const int64_t input_size = recurrence.x.dims[2];
    weights.input.multiply({steps.size() * recurrence.batch,
                            recurrence.x.data<float>() + first * input_size,
                            input_size,
                            result,
                            gate_size,
                            {&add_bias, 1}});
  }

  void run_sequences(const Call& call, const Recurrence& recurrence, const Weights& weights, const Tensor& projected,
                     const std::vector<int64_t>& lengths, int64_t direction, int64_t first, int64_t rows,
                     Lookahead* lookahead = nullptr) const {
    const int64_t hidden = recurrence.hidden, gate_size = gate_count_ * hidden,
                  state = (direction * recurrence.batch + first) * hidden;
    const Tensor scratch = Tensor::zeros(DType::f32, {rows + 1, gate_size + hidden});
    const float* zeros = scratch.data<float>() + rows * scratch.dims[1];
    const MatrixView h{recurrence.h.data<float>() + state, hidden, rows, hidden},
        c{recurrence.c.data<float>() + state, hidden, rows, hidden};
    const MatrixView workspace{scratch.data<float>(), gate_size + hidden, rows, gate_size + hidden},
        previous_c = workspace.slice_columns(gate_size, hidden);
    TimeStep step{weights,
                  &activations_[direction * activations_.size() / directions_],
                  call.has(7) ? call.input(7).data<float>() + direction * 3 * hidden : nullptr,
                  call.has(3) ? call.input(3).data<float>() + (direction + 1) * 2 * gate_size - hidden : zeros,
                  {},
                  workspace.slice_columns(0, gate_size),
                  h,
                  c};
    const auto copy_row = [&](const MatrixView& target, const float* source, int64_t row) {
      std::memcpy(target.data + row * target.stride, source, hidden * sizeof(float));
    };
    for (int64_t index = 0, step_count = projected.dims[1]; index < step_count; ++index) {
      const int64_t time = reverses_ || direction == 1 ? step_count - 1 - index : index,
                    row = time * recurrence.batch + first;
      if (lookahead) lookahead->wait_for_step(index);
      step.projected = {projected.data<float>() + direction * projected.strides[0] + row * gate_size, gate_size, rows,
                        gate_size};
      step.next = {recurrence.y.data<float>() + (row * directions_ + direction) * hidden, directions_ * hidden, rows,
                   hidden};
      if (!lengths.empty()) previous_c.set(Kind::identity, c, c);
      gate_count_ == 4 ? run_lstm_cell(step) : is_gru() ? run_gru_cell(step) : run_rnn_cell(step);
      for (int64_t sequence = 0; sequence < rows; ++sequence) {
        if (lengths.empty() || time < lengths[first + sequence]) {
          copy_row(h, step.next.data + sequence * step.next.stride, sequence);
        } else {
          copy_row(step.next, zeros, sequence);
          copy_row(c, lengths[first + sequence] ? previous_c.data + sequence * previous_c.stride : zeros, sequence);
          if (lengths[first + sequence] == 0) copy_row(h, zeros, sequence);
        }
      }
    }
  }

  void run_rnn_cell(const TimeStep& step) const {
    step.gates.set_matmul(step.h, step.weights.gates, step.projected.operand());
    step.next.apply_activation(step.activations[0], step.gates);
  }

  void run_lstm_cell(const TimeStep& step) const {
    const int64_t hidden = step.h.columns;
    const auto gate = [&](int index) { return step.gates.slice_columns(index * hidden, hidden); };
    const MatrixView input = gate(0), output = gate(1), forget = gate(2), candidate = gate(3), &c = step.c,
                     &next = step.next;
    const auto apply_peephole = [&](int index) {
      next.set({Kind::mul}, c.operand(), {step.peepholes + index * hidden, 0, false});
      gate(index).set(Kind::add, gate(index), next);
      gate(index).apply_activation(step.activations[0], gate(index));
    };
    if (quantizes_state_) fake_quantize(next, step.h);
    step.gates.set_matmul(quantizes_state_ ? next : step.h, step.weights.gates, step.projected.operand());
    if (step.peepholes) {
      apply_peephole(0);
      apply_peephole(2);
    } else
      step.gates.slice_columns(0, 3 * hidden).apply_activation(step.activations[0], step.gates);
    if (couples_gates_) forget.set({Kind::linear, -1, 1}, input.operand(), {});
    candidate.apply_activation(step.activations[1], candidate);
    candidate.set(Kind::mul, candidate, input);
    c.set(Kind::mul, c, forget);
    c.set(Kind::add, c, candidate);
    if (step.peepholes) apply_peephole(1);
    next.apply_activation(step.activations[2], c);
    next.set(Kind::mul, next, output);
  }

  void run_gru_cell(const TimeStep& step) const {
    const int64_t hidden = step.h.columns;
    const MatrixView update_and_reset = step.gates.slice_columns(0, 2 * hidden),
                     update = update_and_reset.slice_columns(0, hidden),
                     reset = update_and_reset.slice_columns(hidden, hidden);
    const MatrixView candidate = step.gates.slice_columns(2 * hidden, hidden), &next = step.next;
    update_and_reset.set_matmul(step.h, step.weights.gates, step.projected.operand());
    update_and_reset.apply_activation(step.activations[0], update_and_reset);
    if (!linear_before_reset_) reset.set(Kind::mul, reset, step.h);
    candidate.set_matmul(linear_before_reset_ ? step.h : reset, step.weights.candidate,
                         {step.candidate_bias, 0, false});
    if (linear_before_reset_) candidate.set(Kind::mul, candidate, reset);
    candidate.set(Kind::add, candidate, step.projected.slice_columns(2 * hidden, hidden));
    candidate.apply_activation(step.activations[1], candidate);
    next.set(Kind::sub, step.h, candidate);
    next.set(Kind::mul, next, update);
    next.set(Kind::add, next, candidate);
  }

  int gate_count_;
  int64_t directions_;
  bool reverses_, batch_first_, couples_gates_, linear_before_reset_, quantizes_state_;
  std::vector<Activation> activations_;
  std::vector<Weights> weights_;
};

}  // namespace

KernelPtr make_packed_recurrent(const Attributes& attributes) { return std::make_shared<PackedRecurrent>(attributes); }

static const KernelFactory packed_recurrent("packed_recurrent", make_packed_recurrent);

}  // namespace opweld
