#include "ops/tensor/boxes.h"

#include <cmath>

#include "runtime/parallel.h"

namespace opweld {
namespace {

struct Box {
  float top, left, bottom, right;

  Box(const float* coordinates, bool is_center_format) {
    if (is_center_format) {
      top = coordinates[1] - coordinates[3] / 2;
      bottom = coordinates[1] + coordinates[3] / 2;
      left = coordinates[0] - coordinates[2] / 2;
      right = coordinates[0] + coordinates[2] / 2;
    } else {
      top = std::min(coordinates[0], coordinates[2]);
      bottom = std::max(coordinates[0], coordinates[2]);
      left = std::min(coordinates[1], coordinates[3]);
      right = std::max(coordinates[1], coordinates[3]);
    }
  }
  float area() const { return (bottom - top) * (right - left); }
};

// A structure of arrays, so that the IoU loop is vectorized.
class SelectedBoxes {
 public:
  void add_box(const Box& box) {
    tops_.push_back(box.top);
    lefts_.push_back(box.left);
    bottoms_.push_back(box.bottom);
    rights_.push_back(box.right);
    areas_.push_back(box.area());
  }

  bool has_overlap(const Box box, float threshold) const {
    constexpr size_t kBlockSize = 32;
    const float area = box.area();
    for (size_t first = 0; first < tops_.size(); first += kBlockSize) {
      int is_suppressed = 0;
      for (size_t position = first, end = std::min(first + kBlockSize, tops_.size()); position < end; ++position) {
        const float top = tops_[position], left = lefts_[position], bottom = bottoms_[position],
                    right = rights_[position];
        const float height = std::min(bottom, box.bottom) - std::max(top, box.top);
        const float width = std::min(right, box.right) - std::max(left, box.left), intersection = height * width;
        is_suppressed |=
            (height > 0) & (width > 0) & (intersection / (area + areas_[position] - intersection) > threshold);
      }
      if (is_suppressed) return true;
    }
    return false;
  }

 private:
  std::vector<float> tops_, lefts_, bottoms_, rights_, areas_;
};

struct Suppression {
  bool is_center_format;
  int64_t max_output_count;
  float iou_threshold, score_threshold;

  std::vector<int64_t> select_boxes(const float* boxes, const float* scores, int64_t box_count) const {
    std::vector<std::pair<float, int64_t>> candidates;  // (-score, index), so ascending order is by descending score
    for (int64_t index = 0; index < box_count; ++index)
      if (scores[index] > score_threshold) candidates.emplace_back(-scores[index], index);
    std::vector<int64_t> selected;
    SelectedBoxes selected_boxes;
    // Often only a prefix is needed, so the candidates are sorted in geometrically growing chunks.
    for (int64_t position = 0, sorted_count = 0, size = candidates.size();
         position < size && int64_t(selected.size()) < max_output_count; ++position) {
      if (position == sorted_count) {
        sorted_count = std::min(size, 4 * sorted_count + 2 * std::min(max_output_count, size));
        std::nth_element(candidates.begin() + position, candidates.begin() + sorted_count, candidates.end());
        std::sort(candidates.begin() + position, candidates.begin() + sorted_count);
      }
      const Box box(boxes + 4 * candidates[position].second, is_center_format);
      if (selected_boxes.has_overlap(box, iou_threshold)) continue;
      selected_boxes.add_box(box);
      selected.push_back(candidates[position].second);
    }
    return selected;
  }
};

template <class T>
T get_scalar_input(const Call& call, int index, T default_value) {
  if (!call.has(index)) return default_value;
  check(call.input(index).size() == 1, "input ", index, " must have 1 element; got shape ", call.input(index).dims);
  return *call.input(index).data<T>();
}

}  // namespace

KernelPtr make_non_max_suppression(const Attributes& attributes) {
  return make_function_kernel(
      Layout::dense, Layout::dense, [is_center_format = attributes.integer("center_point_box", 0) != 0](Call& call) {
        const Tensor &boxes = call.input(0), &scores = call.input(1);
        check(scores.rank() == 3 && boxes.dims == Dims{scores.dims[0], scores.dims[2], 4},
              "expected boxes [batch, n, 4] and scores [batch, classes, n]; got ", boxes.dims, " and ", scores.dims);
        const Suppression suppression{is_center_format, get_scalar_input<int64_t>(call, 2, 0),
                                      get_scalar_input(call, 3, 0.0f), get_scalar_input(call, 4, -INFINITY)};
        const int64_t class_count = scores.dims[1], box_count = scores.dims[2],
                      task_count = box_count ? scores.dims[0] * class_count : 0;
        std::vector<std::vector<int64_t>> selected(task_count);
        parallel_tasks(task_count, scores.size() * 4, [&](int64_t task, int) {
          selected[task] = suppression.select_boxes(boxes.data<float>() + task / class_count * box_count * 4,
                                                    scores.data<float>() + task * box_count, box_count);
        });
        int64_t selected_count = 0;
        for (const std::vector<int64_t>& indices : selected) selected_count += indices.size();
        call.output() = Tensor::empty(DType::i64, {selected_count, 3});
        int64_t* output = call.output().data<int64_t>();
        for (int64_t task = 0; task < task_count; ++task)
          for (int64_t index : selected[task]) {
            *output++ = task / class_count;
            *output++ = task % class_count;
            *output++ = index;
          }
      });
}

static const KernelFactory non_max_suppression("non_max_suppression", make_non_max_suppression);

}  // namespace opweld
