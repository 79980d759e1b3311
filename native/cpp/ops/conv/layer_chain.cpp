#include "ops/conv/layer_chain.h"

#include "ops/conv/layer_stream.h"
#include "ops/conv/layer_timer.h"
#include "runtime/copy.h"
#include "runtime/cpu.h"

namespace opweld {
namespace {

// Reuses its buffers, so that a thread's tensors stay in that thread's cache.
class ImagePool {
 public:
  // Channels-last, with aligned pixels.
  Tensor allocate_image(Dims shape) {
    const int64_t channels = shape[1];
    shape[1] = get_aligned_pixel_stride(channels);
    auto buffer = buffers_.end();
    for (auto item = buffers_.begin(); item != buffers_.end(); ++item)
      if (item->storage.use_count() == 1 && item->size() >= shape.product() && buffer == buffers_.end()) buffer = item;
    if (buffer == buffers_.end()) buffer = buffers_.insert(buffer, Tensor::empty(DType::f32, {shape.product()}));
    Tensor view = *buffer;
    // A separate reference count tells the chain when the tensor has no other consumer.
    view.storage = std::shared_ptr<void>(view.bytes, [owner = buffer->storage](void*) {});
    const Dims order = get_channels_last_order(shape.size()), strides = compute_dense_strides(shape.permuted(order));
    view.dims = view.strides = shape;
    for (int position = 0; position < order.size(); ++position) view.strides[order[position]] = strides[position];
    view.dims[1] = channels;
    return view;
  }

 private:
  std::vector<Tensor> buffers_;
};

std::unique_ptr<Layer> bind_node_sources(const ChainNode& node, const Dims& input, const std::vector<Tensor>& values) {
  std::vector<Tensor> sources;
  for (int64_t index = 0; index < node.layer->source_count(); ++index)
    sources.push_back(values.at(node.operands.at(index)));
  return node.layer->bind_sources(input, sources);
}

class ChainRun {
 public:
  ChainRun(const std::vector<ChainNode>& nodes, std::vector<Tensor> values)
      : nodes_(nodes), input_count_(values.size()), last_consumer_(input_count_ + nodes.size(), -1) {
    geometries_.reserve(nodes.size());
    values.reserve(last_consumer_.size());
    Dims shape = values.at(0).dims;
    for (const ChainNode& node : nodes) {
      for (int64_t operand : node.operands) last_consumer_.at(operand) = layers_.size();
      const std::unique_ptr<Layer> bound_layer = bind_node_sources(node, shape, values);
      layers_.push_back(node.layer);
      const Layer& layer = bound_layer ? *bound_layer : *node.layer;
      shape = geometries_.emplace_back(layer.get_geometry(shape)).shape;
      work_ += estimate_work(layer, geometries_.back());
      values.push_back({DType::f32, shape});
    }
  }

  const Dims& shape() const { return geometries_.back().shape; }

  // Whether each thread should run whole images through all layers, without synchronization.
  bool should_run_by_image() const {
    constexpr double kMaxImbalance = 1.125;
    const int64_t batch = shape()[0], threads = choose_thread_count(work_);
    if (batch < 2 || nodes_.size() < 2) return false;
    if (estimate_makespan(threads, batch, {}, {}, {1, 1}) * threads > batch * kMaxImbalance) return false;
    // Each image then makes its own pass over the weights.
    for (size_t index = 0; index < nodes_.size(); ++index)
      if (geometries_[index].image_pixels() < 48 &&
          layers_[index]->weight_count() * 16 > get_hardware_config().l2_cache_bytes)
        return false;
    return true;
  }

  Tensor run_by_image(const std::vector<Tensor>& inputs) {
    const Tensor result = allocate_channels_last(DType::f32, shape());
    const int64_t batch = shape()[0];
    for (ConvGeometry& geometry : geometries_) geometry.shape[0] = 1;
    plan_segments(1);
    std::vector<ImagePool> pools(choose_thread_count(work_));
    parallel_tasks(batch, work_, [&](int64_t image, int thread) {
      std::vector<Tensor> image_inputs = inputs;
      for (Tensor& input : image_inputs)
        if (input.rank() == result.rank() && input.dims[0] != 1) {
          check(input.dims[0] == batch, "expected an operand with a batch size of 1 or ", batch, "; got the shape ",
                input.dims);
          input = input.sliced(0, image, 1);
        }
      run(std::move(image_inputs), pools[thread], result.sliced(0, image, 1));
    });
    return result;
  }

  Tensor run_by_layer(std::vector<Tensor> inputs) {
    plan_segments(choose_thread_count(work_));
    ImagePool pool;
    return run(std::move(inputs), pool);
  }

 private:
  void plan_segments(int max_thread_count) {
    std::vector<bool> is_operand;
    for (size_t index = 0; index < nodes_.size(); ++index)
      is_operand.push_back(last_consumer_[input_count_ + index] >= 0);
    segment_ends_ = choose_segment_ends(layers_, geometries_, is_operand, max_thread_count);
  }

  // Writes the output into `target`, if there is one.
  Tensor run(std::vector<Tensor> values, ImagePool& pool, const Tensor& target = {}) const {
    const int64_t count = nodes_.size();
    values.resize(input_count_ + count);
    Tensor x = last_consumer_[0] < 0 ? std::move(values[0]) : values[0];
    if (!(layers_[0]->can_read_planes() && x.is_dense()) && !(layers_[0]->can_stream() && has_uniform_pixel_stride(x)))
      x = to_channels_last(x);
    for (int64_t first = 0, last; first < count; first = last) {
      last = segment_ends_[first];
      Tensor result = last == count ? target : Tensor();
      std::vector<Stage> stages;
      for (int64_t index = first; index < last; ++index) {
        std::unique_ptr<Layer> bound_layer =
            bind_node_sources(nodes_[index], index == first ? x.dims : geometries_[index - 1].shape, values);
        const Layer* const layer = bound_layer ? bound_layer.get() : layers_[index];
        const Call call = move_operands(values, index);
        if (index == last - 1 && !result && can_overwrite_addend(index, call)) result = call.inputs[1];
        stages.push_back(
            {layer, std::move(bound_layer), &geometries_[index], {layer->post_ops, geometries_[index].shape, call}});
      }
      const Dims& shape = geometries_[last - 1].shape;
      if (!result) result = last == count ? allocate_channels_last(DType::f32, shape) : pool.allocate_image(shape);
      if (result.size() > 0)
        timer_.time_stages(first, stages, ImageRows::from_tensor(x), ImageRows::from_tensor(result));
      x = std::move(result);
      if (last_consumer_[input_count_ + last - 1] >= 0) values[input_count_ + last - 1] = x;
    }
    return x;
  }

  Call move_operands(std::vector<Tensor>& values, int64_t index) const {
    Call call{{Tensor()}};
    const std::vector<int64_t>& operands = nodes_[index].operands;
    for (size_t position = layers_[index]->source_count(); position < operands.size(); ++position)
      call.inputs.push_back(values[operands[position]]);
    for (int64_t operand : operands)
      if (last_consumer_[operand] == index) values[operand] = {};
    return call;
  }

  bool can_overwrite_addend(int64_t index, const Call& call) const {
    return layers_[index]->post_ops.can_overwrite_addend(geometries_[index].shape, call);
  }

  const std::vector<ChainNode>& nodes_;
  ChainTimer timer_{nodes_.size()};
  int64_t input_count_, work_ = 0;
  std::vector<int64_t> last_consumer_;  // of each value as an operand
  std::vector<const Layer*> layers_;
  std::vector<ConvGeometry> geometries_;
  std::vector<int64_t> segment_ends_;
};

// layers: kernels that derive from Layer. operands: for each layer, ChainNode::operands.
KernelPtr make_chain(const Attributes& attributes) {
  std::vector<KernelPtr> kernels;
  std::vector<ChainNode> nodes;
  for (const Attribute& item : attributes["layers"].list()) {
    nodes.push_back({dynamic_cast<const Layer*>(kernels.emplace_back(item.kernel()).get())});
    for (const Attribute& index : attributes["operands"].list().at(nodes.size() - 1).list())
      nodes.back().operands.push_back(index.integer());
    check(nodes.back().layer, "expected layers[", nodes.size() - 1,
          "] to be a convolutional layer; got another kernel");
  }
  check(!nodes.empty(), "expected at least one element in 'layers'; got none");
  return make_function_kernel(Layout::strided, Layout::strided, [kernels, nodes](Call& call) {
    call.output() = run_chain(nodes, std::move(call.inputs));
  });
}

const KernelFactory factory("layer_chain", make_chain);

}  // namespace

Tensor run_chain(const std::vector<ChainNode>& nodes, std::vector<Tensor> inputs) {
  ChainRun chain(nodes, inputs);
  return chain.should_run_by_image() ? chain.run_by_image(inputs) : chain.run_by_layer(std::move(inputs));
}

}  // namespace opweld
