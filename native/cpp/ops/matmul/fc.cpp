#include "ops/matmul/fc.h"

#include <functional>
#include <numeric>

#include "gemm/int16.h"
#include "gemm/paired.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

void check_gate(const std::vector<int64_t>& widths) {
  check(widths.size() == 2, "gated FC requires 2 weight matrices; got ", widths.size());
  check(widths[0] == widths[1], "gated FC requires equal column counts; got ", widths[0], " and ", widths[1]);
}

// True for a model that was trained in bfloat16 and exported in float32.
bool is_exact_in_bf16(const Tensor& weights) {
  const Tensor lines = weights.transposed(weights.memory_order());
  for (int64_t first = 0, count = 1; first < lines.dims[0]; first += count, count = 32) {
    const Tensor chunk = copy_to_dense(lines.sliced(0, first, std::min(count, lines.dims[0] - first)));
    const auto* bits = reinterpret_cast<const uint32_t*>(chunk.data<float>());
    if (std::accumulate(bits, bits + chunk.size(), 0u, std::bit_or()) & 0xffff) return false;
  }
  return true;
}

PackedMatrix pack_fc_weights(const std::vector<Tensor>& parts, const Attributes& attributes) {
  const PackedMatrix::Shape shape = PackedMatrix::get_shape(parts, attributes.has("gate") ? 2 : 1);
  const Tensor bias = attributes.has("bias") ? attributes["bias"].tensor() : Tensor();
  const std::string storage = attributes.has("storage") ? attributes["storage"].text() : "";
  if (storage == "int16" || storage == "int16_weights") {
    const simd::Int16Method method = storage == "int16" ? select_int16_method() : simd::Int16Method::dequantized;
    if (auto quantized = pack_int16(parts, shape, bias, method, true)) return std::move(*quantized);
  }
  const bool use_bf16 =
      storage == "bfloat16" || (shape.k * shape.columns >= get_tuning_config().min_bf16_storage_weights &&
                                std::all_of(parts.begin(), parts.end(), is_exact_in_bf16));
  if (storage == "paired")
    if (auto paired = pack_paired(parts, shape, bias, kMatmulTolerance, use_bf16)) return std::move(*paired);
  PackedMatrix matrix(use_bf16 ? make_bf16_storage_format() : make_f32_format(), shape, bias);
  matrix.pack(parts);
  return matrix;
}

class Fc : public Kernel, public WeightPrefetcher {
 public:
  Fc(std::shared_ptr<const PackedMatrix> weights, std::vector<int64_t> widths, const Attributes& attributes)
      : weights_(std::move(weights)),
        widths_(std::move(widths)),
        row_axes_(attributes["row_axes"].integer()),
        post_ops_(attributes),
        gate_(attributes, "gate"),
        gated_(attributes.has("gate")) {
    set_group_count(weights_->groups());
    for (const auto& panel : weights_->panels()) panel_addresses_.push_back(weights_->get_weights(panel));
    if (!gated_) return;
    check_gate(widths_);
    check(weights_->groups() == 2, "gated FC requires weights with 2 groups; got ", weights_->groups());
    widths_.pop_back();
  }

  Layout accepts(int) const override { return Layout::strided; }
  std::string variant() const override { return weights_->format().name; }
  const WeightPrefetcher* get_weight_prefetcher() const override { return this; }
  BatchingTraits get_batching_traits() const override {
    return {BatchingTraits::Mode::row_wise, weights_->byte_count(), static_cast<int>(row_axes_)};
  }

  void run(Call& call) const override {
    const int64_t k = weights_->k(), columns = gated_ ? widths_[0] : weights_->columns();
    const FcShape shape(call.input(0).dims, row_axes_, k, columns);
    const Tensor x = to_dense_rows(reshape_tensor(call.input(0), {shape.rows, k}));
    const BoundPostOps bound = post_ops_.bind(shape.result, call), bound_gate = gate_.bind(shape.result, call);
    const Epilogue gate(bound_gate.list());
    Tensor result = Tensor::empty(DType::f32, shape.result);
    MatmulArgs args{shape.rows, x.data<float>(), x.strides[0], result.data<float>(), columns, Epilogue(bound.list())};
    args.gate = gated_ ? &gate : nullptr;
    weights_->multiply_or_gemv(args);
    set_group_count(weights_->should_use_gemv(shape.rows) ? simd::kGemvStreams : weights_->groups());
    if (widths_.size() == 1) {
      call.output() = std::move(result);
      return;
    }
    for (size_t index = 0, first = 0; index < widths_.size(); first += widths_[index++])
      call.outputs.at(index) = result.sliced(row_axes_, first, widths_[index]);
  }

 private:
  std::shared_ptr<const PackedMatrix> weights_;
  std::vector<int64_t> widths_;
  int64_t row_axes_;
  PostOps post_ops_, gate_;
  bool gated_;
};

}  // namespace

FcShape::FcShape(const Dims& x, int64_t row_axes, int64_t k, int64_t columns) {
  check(row_axes >= 0 && row_axes <= x.size() && x.slice(row_axes, x.size()).product() == k,
        "cannot multiply the shapes ", x, " and ", Dims{k, columns});
  rows = x.slice(0, row_axes).product();
  result = x.slice(0, row_axes) + Dims{columns};
}

KernelPtr make_fc(std::shared_ptr<const PackedMatrix> weights, std::vector<int64_t> widths,
                  const Attributes& attributes) {
  return std::make_shared<Fc>(std::move(weights), std::move(widths), attributes);
}

KernelPtr make_packed_fc(const Attributes& attributes) {
  std::vector<Tensor> parts;
  std::vector<int64_t> widths;
  for (const Attribute& part : attributes["weights"].list()) {
    parts.push_back(part.tensor());
    widths.push_back(parts.back().dim(1));
  }
  if (attributes.has("gate")) check_gate(widths);
  return make_fc(std::make_shared<PackedMatrix>(pack_fc_weights(parts, attributes)), widths, attributes);
}

static const KernelFactory factory("packed_fc", make_packed_fc);

}  // namespace opweld
