#include "ops/tensor/pad.h"

#include "ops/conv/window.h"
#include "runtime/copy.h"
#include "runtime/range.h"

namespace opweld {
namespace {

constexpr int64_t kMaxTileElements = 1 << 16;

// Fills `view` from index `size` on along `axis`. The leading pad is filled through a reversed view.
void pad_end(const Tensor& view, int axis, int64_t size, const std::string& mode, const Tensor& value) {
  const int64_t padded_size = view.dims[axis];
  if (padded_size == size) return;
  if (mode == "constant") return copy_into(view.sliced(axis, size, padded_size - size), value);
  check(size > 0, "mode '", mode, "' requires a non-empty axis; got size 0 on axis ", axis);
  if (mode == "edge" || size == 1)
    return copy_into(view.sliced(axis, size, padded_size - size), view.sliced(axis, size - 1, 1));
  for (int64_t filled = size, count; filled < padded_size; filled += count) {
    count = std::min(padded_size - filled, size - (mode == "reflect"));
    copy_into(view.sliced(axis, filled, count),
              mode == "reflect" ? view.sliced(axis, filled - 2, count, -1) : view.sliced(axis, filled - size, count));
  }
}

// `starts` is the offset of `x` in `result`, per axis.
void fill_padded(const Tensor& result, const Tensor& x, const Dims& starts, const std::string& mode,
                 const Tensor& value) {
  // The view of `result` that includes the pads of the axes before `axis` only.
  const auto get_partial_view = [&](int axis) {
    Tensor part = result;
    for (; axis < x.rank(); ++axis) part = part.sliced(axis, starts[axis], x.dims[axis]);
    return part;
  };
  copy_into(get_partial_view(0), x);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Tensor part = get_partial_view(axis + 1);
    const int64_t size = x.dims[axis], end = starts[axis] + size;
    pad_end(part.sliced(axis, starts[axis], result.dims[axis] - starts[axis]), axis, size, mode, value);
    pad_end(part.sliced(axis, end - 1, end, -1), axis, size, mode, value);
  }
}

}  // namespace

KernelPtr make_pad(const Attributes& attributes) {
  const std::string mode = attributes["mode"].text();
  check(mode == "constant" || mode == "edge" || mode == "reflect" || mode == "wrap",
        "mode must be constant, edge, reflect or wrap; got '", mode, "'");
  return make_function_kernel(Layout::strided, Layout::dense, [=](Call& call) {
    constexpr int64_t kMaxPad = int64_t{1} << 40;
    Tensor x = call.input(0);
    const Dims axes = call.has(3) ? call.input(3).to_dims() : make_identity_order(x.rank()), order = x.memory_order();
    const std::vector<int64_t> pads = call.input(1).to_integers();
    check(int(pads.size()) == 2 * axes.size(), "pads must have ", 2 * axes.size(), " elements for ", axes.size(),
          " axes; got ", pads.size());
    const Tensor value =
        call.has(2) && call.input(2).size() ? reshape_tensor(call.input(2), {}) : Tensor::zeros(x.dtype, {});
    Dims shape = x.dims, starts = Dims::filled(x.rank(), 0);
    for (int index = 0; index < axes.size(); ++index) {
      const int axis = normalize_axis(axes[index], x.rank());
      const int64_t begin_pad = pads[index], end_pad = pads[index + axes.size()], size = x.dims[axis];
      check(std::max(begin_pad, end_pad) < kMaxPad && std::min(begin_pad, end_pad) > -kMaxPad &&
                size + begin_pad + end_pad >= 0,
            "pads must be below 2^40 in magnitude and give a non-negative size; got ", begin_pad, " and ", end_pad,
            " for axis ", axis, " of size ", size);
      shape[axis] = size + begin_pad + end_pad;
      const int64_t first = std::clamp<int64_t>(-begin_pad, 0, size), end = std::clamp(size + end_pad, first, size);
      x = x.sliced(axis, first, end - first);
      starts[axis] = std::clamp<int64_t>(begin_pad, 0, shape[axis] - x.dims[axis]);
    }
    const Tensor result = call.output() = Tensor::allocate_in_order(x.dtype, shape, order);
    if (result.size() == 0) return;
    // An unpadded outermost axis is tiled, so that a tile is still in cache when its pads are filled.
    const int outer =
        std::find_if(order.begin(), order.end(), [&](int64_t axis) { return shape[axis] > 1; }) - order.begin();
    if (outer == x.rank() || shape[order[outer]] != x.dims[order[outer]])
      return fill_padded(result, x, starts, mode, value);
    const int axis = order[outer];
    const int64_t work = result.size() / 2, thread_count = choose_thread_count(work);
    if (shape[axis] < thread_count) return fill_padded(result, x, starts, mode, value);  // each copy is parallel
    const int64_t tile_count =
        choose_tile_count(thread_count, 1, {shape[axis], 0, divide_up(result.size(), kMaxTileElements)});
    parallel_for(tile_count, work, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        const Range part = Range{0, shape[axis]}.part(tile, tile_count);
        fill_padded(result.sliced(axis, part.first, part.size()), x.sliced(axis, part.first, part.size()), starts, mode,
                    value);
      }
    });
  });
}

KernelPtr make_block_shuffle(const Attributes& attributes) {
  const bool is_depth_to_space = attributes["op"].text() == "DepthToSpace";
  const bool is_crd = attributes.has("mode") && attributes["mode"].text() == "CRD";
  const int64_t block_size = attributes["blocksize"].integer();
  check(block_size > 0 && block_size < (1 << 20), "blocksize must be in [1, 2^20); got ", block_size);
  return make_function_kernel(Layout::strided, Layout::dense, [=](Call& call) {
    const Tensor& x = call.input(0);
    const Dims& input_shape = x.dims;
    check(x.rank() == 4 && (is_depth_to_space ? input_shape[1] % (block_size * block_size)
                                              : input_shape[2] % block_size + input_shape[3] % block_size) == 0,
          "the input must have rank 4 and ",
          is_depth_to_space ? "channels divisible by the square of" : "height and width divisible by",
          " blocksize=", block_size, "; got shape ", input_shape);
    const Dims output_shape = is_depth_to_space ? Dims{input_shape[0], input_shape[1] / block_size / block_size,
                                                       input_shape[2] * block_size, input_shape[3] * block_size}
                                                : Dims{input_shape[0], input_shape[1] * block_size * block_size,
                                                       input_shape[2] / block_size, input_shape[3] / block_size};
    const Tensor result = call.output() =
        x.is_dense() ? Tensor::empty(x.dtype, output_shape) : allocate_channels_last(x.dtype, output_shape);
    if (result.size() == 0) return;
    // Splitting axes never copies, so these are views.
    const Tensor &spatial = is_depth_to_space ? result : x, &stacked = is_depth_to_space ? x : result;
    const int64_t batch = input_shape[0], channels = spatial.dims[1], height = stacked.dims[2], width = stacked.dims[3];
    const Tensor space = reshape_tensor(spatial, {batch, channels, height, block_size, width, block_size});
    const Tensor depth = is_crd ? reshape_tensor(stacked, {batch, channels, block_size, block_size, height, width})
                                      .transposed({0, 1, 4, 2, 5, 3})
                                : reshape_tensor(stacked, {batch, block_size, block_size, channels, height, width})
                                      .transposed({0, 3, 4, 1, 5, 2});
    copy_into(is_depth_to_space ? space : depth, is_depth_to_space ? depth : space);
  });
}

static const KernelFactory factories[] = {{"pad", make_pad}, {"block_shuffle", make_block_shuffle}};

}  // namespace opweld
