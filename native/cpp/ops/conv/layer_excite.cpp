// Squeeze-and-excitation: x * excite(squeeze(the mean of each channel)).
#include "ops/conv/indirection.h"
#include "ops/conv/layer.h"
#include "ops/conv/pool.h"
#include "runtime/parallel.h"

namespace opweld {
namespace {

// NAME_weights, NAME_bias (optional) and NAME_post_ops, which take no operands.
class Projection {
 public:
  Projection(const Attributes& attributes, const std::string& name)
      : filters_(attributes[name + "_weights"].tensor(), attributes.copy_tensor(name + "_bias"), 1),
        indirection_({{filters_.k()}, {1}}),
        epilogue_(PostOps(Attributes{{{"post_ops", attributes[name + "_post_ops"]}}}), {1, 1}, Call{{Tensor()}}) {}

  int64_t k() const { return filters_.k(); }
  int64_t columns() const { return filters_.columns(); }

  std::vector<float> multiply_rows(const std::vector<float>& rows) const {
    const int64_t count = rows.size() / k();
    std::vector<float> result(count * columns());
    parallel_for(filters_.panels().size(), count * filters_.weight_count() / 8, [&](int64_t begin, int64_t end) {
      filters_.multiply({rows.data(), k(), nullptr, indirection_.k_offsets.data()}, {0, count}, {begin, end},
                        result.data(), columns(), epilogue_);
    });
    return result;
  }

 private:
  Filters filters_;
  IndirectionBuffer indirection_;
  ImageEpilogue epilogue_;
};

class ExciteRun : public LayerRun {
 public:
  ExciteRun(std::vector<float> gates, const ConvGeometry& geometry) : gates_(std::move(gates)), geometry_(geometry) {}

  void compute_pixels(const ImageRows& input, Range pixels, Range, float* target,
                      int64_t target_stride) const override {
    const int64_t image_pixels = geometry_.image_pixels(), channels = geometry_.channels();
    for (int64_t pixel = pixels.first, count; pixel < pixels.last; pixel += count, target += count * target_stride) {
      count = std::min(image_pixels - pixel % image_pixels, pixels.last - pixel);
      OPWELD_SIMD(map_tile)({simd::MapKind::mul}, target, target_stride,
                            {input.data + pixel * input.pixel_stride, input.pixel_stride, false},
                            {&gates_[pixel / image_pixels * channels], 0, false}, count, channels);
    }
  }

 private:
  std::vector<float> gates_;
  const ConvGeometry& geometry_;
};

class ExciteLayer : public Layer {
 public:
  explicit ExciteLayer(const Attributes& attributes)
      : Layer({}), squeeze_(attributes, "squeeze"), excite_(attributes, "excite") {
    check(squeeze_.columns() == excite_.k() && excite_.columns() == squeeze_.k(), "expected excite_weights of shape ",
          Dims{squeeze_.k(), squeeze_.columns()}, "; got ", Dims{excite_.columns(), excite_.k()});
  }

  ConvGeometry get_geometry(const Dims& input) const override {
    ConvGeometry geometry(input);
    check(input[1] == squeeze_.k(), "the input has ", input[1], " channels, not ", squeeze_.k());
    return geometry;
  }
  bool can_stream() const override { return false; }
  int64_t weight_count() const override { return 4 * squeeze_.k(); }
  std::unique_ptr<LayerRun> start_run(const ConvGeometry& geometry, const ImageRows& input,
                                      const Epilogue&) const override {
    const int64_t batch = geometry.shape[0], pixels = geometry.image_pixels(), channels = geometry.channels();
    std::vector<float> gates(batch * channels);
    const auto compute_gates = [&](int64_t begin, int64_t end) {
      const std::vector<float> means = compute_pixel_means(input.data + begin * pixels * input.pixel_stride,
                                                           input.pixel_stride, end - begin, pixels, channels);
      const std::vector<float> result = excite_.multiply_rows(squeeze_.multiply_rows(means));
      std::copy(result.begin(), result.end(), gates.begin() + begin * channels);
    };
    // For small images, the means and both projections share one barrier.
    const int64_t image_work = pixels * channels / 2 + channels * squeeze_.columns();
    if (choose_thread_count(image_work) == 1)
      parallel_for(batch, batch * image_work, compute_gates);
    else
      compute_gates(0, batch);
    return std::make_unique<ExciteRun>(std::move(gates), geometry);
  }

 private:
  Projection squeeze_, excite_;
};

const KernelFactory factory("squeeze_excite", [](const Attributes& attributes) -> KernelPtr {
  return std::make_shared<ExciteLayer>(attributes);
});

}  // namespace
}  // namespace opweld
