// Feature maps that are resized and then added or concatenated, row by row and without intermediate tensors.
#include "ops/conv/layer.h"
#include "ops/tensor/resampling.h"
#include "runtime/copy.h"
#include "runtime/scratch.h"
#include "ukernels/blend.h"

namespace opweld {
namespace {

constexpr int64_t kMaxRowTaps = 64, kMaxUncheckedSize = 1 << 20;

// From a list of (name, value).
Attributes parse_attributes(const Attribute& pairs) {
  Attributes attributes;
  for (const Attribute& pair : pairs.list()) attributes.items[pair.list().at(0).text()] = pair.list().at(1);
  return attributes;
}

// first, channels: its channel range in the output. Sources with the same range are added.
// With the attributes of ONNX's Resize, it is resized. With kernel_shape and those of Conv too, it has a group of
// channels for each kernel position, and each group is shifted by that position before all are added.
struct Source {
  int64_t first, channels;
  Dims kernel;
  Window window;
  std::optional<Resampling> resampling;

  explicit Source(const Attributes& attributes)
      : first(attributes["first"].integer()),
        channels(attributes["channels"].integer()),
        kernel(attributes.has("kernel_shape") ? attributes.dims("kernel_shape") : Dims{1, 1}),
        window(attributes) {
    if (attributes.has("mode")) resampling.emplace(attributes);
    check(first >= 0 && channels > 0, "a merge source requires first >= 0 and channels > 0; got ", first, " and ",
          channels);
    check(kernel.size() == 2 && kernel.product() > 0 && kernel[0] * 4 <= kMaxRowTaps &&
              (resampling || kernel.product() == 1),
          "a merge source requires a 2-D kernel_shape of height 1 to ", kMaxRowTaps / 4,
          ", or [1, 1] without a mode; got ", kernel);
    check(!resampling || (!resampling->crops() && !resampling->antialiases),
          "a merge source requires a Resize without cropping or antialias; got one with either");
  }
};

// A source in one request.
struct FeatureMap {
  const Source* source;
  Call resize;  // the map, and the rest of Resize's inputs
  ConvGeometry geometry;

  const Tensor& tensor() const { return resize.inputs[0]; }

  Samples get_samples(int axis) const {
    if (source->resampling) return source->resampling->compute_samples(resize, axis);
    return {};
  }
  // Returns the range of the unresized map that `outputs` read.
  static Range get_input_range(const WindowAxis& axis, const Samples& samples, Range outputs) {
    if (axis.output == 1) outputs = {0, 1};
    const Range resized = axis.get_input_range(outputs);
    if (samples.indices.empty()) return axis.clamp_to_input(resized);
    const auto clamp_index = [&](int64_t index) { return std::clamp<int64_t>(index, 0, axis.input - 1); };
    return {samples.indices[clamp_index(resized.first) * samples.count],
            samples.indices[(clamp_index(resized.last - 1) + 1) * samples.count - 1] + 1};
  }
  // Calls visit(index in the map, kernel_index, weight). Zero weights are skipped, so they cannot propagate an
  // infinity.
  template <class Visit>
  static void for_each_tap(const WindowAxis& axis, const Samples& samples, int64_t output, Visit visit) {
    for (int64_t kernel_index = 0; kernel_index < axis.kernel; ++kernel_index) {
      const int64_t index =
          (axis.output == 1 ? 0 : output) * axis.stride + kernel_index * axis.dilation - axis.pad_begin;
      if (index < 0 || index >= axis.input) continue;
      for (int64_t tap = index * samples.count; tap < (index + 1) * samples.count; ++tap)
        if (samples.weights[tap] != 0) visit(samples.indices[tap], kernel_index, samples.weights[tap]);
    }
  }
};

struct Settings {
  std::vector<Source> sources;
  int64_t channels = 0;
  bool interleave, broadcasts;
  Tensor scale, shift;
};

// Resized sources are first interpolated vertically, into a line of the source's width, and then horizontally.
class MergeRun : public LayerRun {
 public:
  MergeRun(const Settings& settings, const std::vector<FeatureMap>& maps, const ConvGeometry& geometry,
           const Epilogue& epilogue)
      : settings_(settings), geometry_(geometry), epilogue_(epilogue), line_floats_(round_up(settings.channels, 16)) {
    inputs_.reserve(maps.size());
    for (const FeatureMap& map : maps) {
      Input& input = inputs_.emplace_back(Input{&map, map.get_samples(2), map.get_samples(3)});
      if (&map != &maps[0]) {
        input.retained = map.tensor().strides[1] == 1 ? map.tensor() : to_channels_last(map.tensor());
        input.rows = ImageRows::from_tensor(input.retained);
      }
      const auto has_same_offset = [&](const Part& part) { return part.source->first == map.source->first; };
      auto part = std::find_if(parts_.begin(), parts_.end(), has_same_offset);
      if (part == parts_.end()) part = parts_.insert(part, Part{map.source});
      if (!map.source->resampling) {
        part->base = &input;
        continue;
      }
      part->resized.push_back(&input);
      input.line = line_floats_;
      input.tap_stride = round_up(map.source->channels, 16);
      input.line_stride = map.source->kernel[1] * input.tap_stride;
      line_floats_ += map.tensor().dims[3] * input.line_stride;
      part->tap_count += map.source->kernel[1] * input.width.count;
    }
    for (Part& part : parts_) compute_taps(part);
  }

  void compute_pixels(const ImageRows& first_rows, Range pixels, Range, float* target, int64_t stride) const override {
    const Scratch lines(line_floats_);
    std::fill_n(lines.data(), settings_.channels, 0.0f);
    const int64_t output_width = geometry_.width.output, output_height = geometry_.height.output;
    for (int64_t pixel = pixels.first, count; pixel < pixels.last; pixel += count, target += count * stride) {
      count = std::min(output_width - pixel % output_width, pixels.last - pixel);
      const Row row{first_rows,
                    pixel / output_width / output_height,
                    pixel / output_width % output_height,
                    {pixel % output_width, pixel % output_width + count}};
      if (settings_.interleave) {
        const bool swapped = parts_[0].source->first > 0;
        OPWELD_SIMD(interleave_pixels)(target, stride, get_pixels(*parts_[swapped].base, row),
                                       get_pixels(*parts_[!swapped].base, row), count, settings_.channels / 2);
        continue;
      }
      for (const Part& part : parts_) {
        const int64_t first = part.source->first;
        for (const Input* input : part.resized) fill_line(*input, row, lines.data());
        simd::Blend blend{count,
                          part.source->channels,
                          target + first,
                          stride,
                          lines.data(),
                          0,
                          part.taps.data() + row.columns.first * part.tap_count,
                          part.tap_count,
                          part.tap_count};
        if (part.base) {
          const simd::Operand base = get_pixels(*part.base, row);
          blend.base = base.data;
          blend.base_stride = base.row_stride;
        }
        if (settings_.scale) {
          blend.scale = settings_.scale.data<float>() + first;
          blend.shift = settings_.shift.data<float>() + first;
        }
        blend.epilogue = epilogue_.get_register_epilogue(pixel, first);
        OPWELD_SIMD(blend_pixels)(blend);
      }
      epilogue_.apply_remaining(target, stride, pixel, 0, count, settings_.channels);
    }
  }

 private:
  struct Input {
    const FeatureMap* map;
    Samples height, width;
    Tensor retained;
    ImageRows rows;                         // of all inputs but the first, which may be in a ring buffer
    int64_t line, line_stride, tap_stride;  // its line has a group of channels for each kernel column
  };
  // The sources of one range of channels.
  struct Part {
    const Source* source;
    const Input* base = nullptr;
    std::vector<const Input*> resized;
    int64_t tap_count = 0;
    std::vector<simd::BlendTap> taps;  // per output column; unused taps read the zeros before the lines
  };
  struct Row {
    const ImageRows& first_rows;
    int64_t image, y;
    Range columns;

    const ImageRows& get_rows(const Input& input) const { return input.retained ? input.rows : first_rows; }
  };

  void compute_taps(Part& part) const {
    part.taps.resize(geometry_.width.output * part.tap_count);
    for (int64_t x = 0; part.tap_count > 0 && x < geometry_.width.output; ++x) {
      simd::BlendTap* tap = &part.taps[x * part.tap_count];
      for (const Input* input : part.resized)
        FeatureMap::for_each_tap(
            input->map->geometry.width, input->width, x, [&](int64_t index, int64_t kernel_index, float weight) {
              *tap++ = {input->line + index * input->line_stride + kernel_index * input->tap_stride, weight};
            });
    }
  }

  static simd::Operand get_pixels(const Input& input, const Row& row) {
    const ConvGeometry& map_geometry = input.map->geometry;
    const int64_t stride = map_geometry.width.output == 1 ? 0 : row.get_rows(input).pixel_stride;
    return {row.get_rows(input).get_row(row.image, map_geometry.height.output == 1 ? 0 : row.y) +
                row.columns.first * stride,
            stride, false};
  }

  static void fill_line(const Input& input, const Row& row, float* lines) {
    const ImageRows& rows = row.get_rows(input);
    simd::BlendTap taps[kMaxRowTaps];
    const int64_t columns = input.map->source->kernel[1], channels = input.map->source->channels;
    int64_t count = 0;
    FeatureMap::for_each_tap(
        input.map->geometry.height, input.height, row.y, [&](int64_t index, int64_t kernel_index, float weight) {
          taps[count++] = {rows.get_row(row.image, index) - rows.data + kernel_index * columns * channels, weight};
        });
    const Range input_range = FeatureMap::get_input_range(input.map->geometry.width, input.width, row.columns);
    for (int64_t kernel_index = 0; kernel_index < columns; ++kernel_index)
      OPWELD_SIMD(blend_pixels)(
          {input_range.size(), channels,
           lines + input.line + input_range.first * input.line_stride + kernel_index * input.tap_stride,
           input.line_stride, rows.data + input_range.first * rows.pixel_stride + kernel_index * channels,
           rows.pixel_stride, taps, count, 0});
  }

  const Settings& settings_;
  const ConvGeometry& geometry_;
  const Epilogue& epilogue_;
  int64_t line_floats_;
  std::vector<Input> inputs_;
  std::vector<Part> parts_;
};

// sources: for each, a list of (name, value). The inputs are each source's map and, if it is resized, the scales or
// sizes of the two spatial axes. zips: interleaves the channels of two sources. broadcasts: a spatial axis of size 1
// may broadcast, as in Add. scale and shift (optional, per channel), then post_ops.
class MergeLayer : public Layer {
 public:
  explicit MergeLayer(const Attributes& attributes) : Layer(attributes) {
    Settings settings{{},
                      0,
                      bool(attributes.integer("zips", 0)),
                      bool(attributes.integer("broadcasts", 0)),
                      attributes.copy_tensor("scale"),
                      attributes.copy_tensor("shift")};
    for (const Attribute& item : attributes["sources"].list()) {
      const Source& source = settings.sources.emplace_back(parse_attributes(item));
      settings.channels = std::max(settings.channels, source.first + source.channels);
      inputs_ += source.resampling ? 2 : 1;
      weight_count_ += 4 * source.channels * source.kernel.product();
    }
    check(inputs_ > 0, "expected at least one element in 'sources'; got none");
    check(!settings.interleave || (inputs_ == 2 && settings.sources.size() == 2 && !settings.scale && post_ops.empty()),
          "'zips' requires 2 sources without resizing, scale or post_ops; got ", settings.sources.size(),
          " sources with ", inputs_, " inputs");
    check(!settings.scale ||
              (settings.scale.dims == Dims{settings.channels} && settings.shift.dims == settings.scale.dims),
          "expected scale and shift of shape ", Dims{settings.channels}, "; got ", settings.scale.dims, " and ",
          settings.shift.dims);
    settings_ = std::make_shared<Settings>(std::move(settings));
  }

  int64_t source_count() const override { return inputs_ - 1; }

  std::unique_ptr<Layer> bind_sources(const Dims& input, const std::vector<Tensor>& sources) const override {
    auto layer = std::make_unique<MergeLayer>(*this);
    auto next = sources.begin();
    for (const Source& source : settings_->sources) {
      Call resize{{layer->maps_.empty() ? Tensor{DType::f32, input} : *next++}};
      Dims shape = resize.inputs[0].dims;
      check(shape.size() == 4 && shape[1] == source.channels * source.kernel.product(), "expected ",
            source.channels * source.kernel.product(), " channels and two spatial axes, and got the shape ", shape);
      if (source.resampling) {
        resize.inputs.resize(next->dtype == DType::f32 ? 2 : 3);
        resize.inputs.push_back(to_dense(*next++));
        shape = source.resampling->infer_shape(resize);
        check(resize.inputs[0].size() > 0 || shape.product() == 0, "an empty tensor cannot be resized to ", shape);
        if (shape[2] + shape[3] > kMaxUncheckedSize) allocate(shape.product());  // fails before building huge tables
      }
      const ConvGeometry geometry =
          source.kernel.product() == 1
              ? ConvGeometry(shape)
              : ConvGeometry(shape[0], source.channels, source.window.get_conv_geometry(shape, source.kernel));
      layer->maps_.push_back({&source, std::move(resize), geometry});
    }
    return layer;
  }

  ConvGeometry get_geometry(const Dims& input) const override {
    Dims shape = maps_[0].geometry.shape;
    shape[1] = settings_->channels;
    for (const FeatureMap& map : maps_)
      for (const int axis : {0, 2, 3}) {
        const int64_t size = map.geometry.shape[axis];
        const bool can_broadcast = settings_->broadcasts && axis > 0 && (size == 1 || shape[axis] == 1);
        check(can_broadcast || size == shape[axis], "the shapes ", maps_[0].geometry.shape, " and ", map.geometry.shape,
              " differ along axis ", axis);
        if (shape[axis] == 1) shape[axis] = size;
      }
    ConvGeometry geometry(shape);
    geometry.height.input = input[2];
    geometry.width.input = input[3];
    if (shape.product() == 0) return geometry;
    const Samples samples = maps_[0].get_samples(2);
    for (int64_t y = 0; y < shape[2]; ++y)
      geometry.input_row_ranges.push_back(FeatureMap::get_input_range(maps_[0].geometry.height, samples, {y, y + 1}));
    return geometry;
  }
  bool can_stream() const override { return true; }
  int64_t weight_count() const override { return weight_count_; }
  std::unique_ptr<LayerRun> start_run(const ConvGeometry& geometry, const ImageRows&,
                                      const Epilogue& epilogue) const override {
    return std::make_unique<MergeRun>(*settings_, maps_, geometry, epilogue);
  }

 private:
  std::shared_ptr<const Settings> settings_;
  int64_t inputs_ = 0;
  int64_t weight_count_ = 0;  // of a GEMM that takes as long per pixel
  std::vector<FeatureMap> maps_;
};

const KernelFactory factory("merge_maps", [](const Attributes& attributes) -> KernelPtr {
  return std::make_shared<MergeLayer>(attributes);
});

}  // namespace
}  // namespace opweld
