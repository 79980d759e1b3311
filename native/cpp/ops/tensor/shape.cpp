#include "ops/tensor/shape.h"

#include <cmath>

#include "runtime/parallel.h"
#include "runtime/widest.h"

namespace opweld {
namespace {

template <class T>
int64_t compute_range_length(T start, T limit, T delta) {
  check(delta != 0, "delta must not be 0");
  // long double holds every int64 exactly.
  using Real = std::conditional_t<std::is_integral_v<T>, long double, double>;
  const Real length = std::ceil((Real(limit) - Real(start)) / Real(delta));
  check(length < 1e18, "the length of the range must be finite and below 1e18; got ", length);
  return length > 0 ? static_cast<int64_t>(length) : 0;
}

}  // namespace

KernelPtr make_shape(const Attributes& attributes) {
  const int64_t start = attributes.integer("start", 0), end = attributes.integer("end", Dims::kMaxRank);
  return make_function_kernel(Layout::any, Layout::any, [=](Call& call) {
    const Dims& dims = call.input(0).dims;
    const auto clamp_axis = [&](int64_t axis) {
      return std::clamp<int64_t>(axis < 0 ? axis + dims.size() : axis, 0, dims.size());
    };
    const Dims part = dims.slice(clamp_axis(start), std::max(clamp_axis(start), clamp_axis(end)));
    call.output() = Tensor::empty(DType::i64, {part.size()});
    std::copy(part.begin(), part.end(), call.output().data<int64_t>());
  });
}

KernelPtr make_size(const Attributes&) {
  return make_function_kernel(Layout::any, Layout::any, [](Call& call) {
    call.output() = Tensor::empty(DType::i64, {});
    *call.output().data<int64_t>() = call.input(0).size();
  });
}

KernelPtr make_constant_of_shape(const Attributes& attributes) {
  const Tensor value =
      attributes.has("value") ? *attributes.copy_tensor("value").try_reshape({}) : Tensor::zeros(DType::f32, {});
  return make_function_kernel(Layout::dense, Layout::dense,
                              [value](Call& call) { call.output() = value.broadcast_to(call.input(0).to_dims()); });
}

KernelPtr make_range(const Attributes&) {
  return make_function_kernel(Layout::dense, Layout::dense, [](Call& call) {
    dispatch_type<int64_t, int32_t, float, double>(call.input(0).dtype, [&](auto zero) {
      using T = decltype(zero);
      const auto read_scalar = [&](int index) {
        check(call.input(index).size() == 1, "start, limit and delta must have 1 element each; got shape ",
              call.input(index).dims);
        return *call.input(index).data<T>();
      };
      const T start = read_scalar(0), delta = read_scalar(2);
      const int64_t length = compute_range_length(start, read_scalar(1), delta);
      call.output() = Tensor::empty(kDTypeOf<T>, {length});
      T* output = call.output().data<T>();
      parallel_for(length, length, [=](int64_t begin, int64_t end) {
        const auto fill = [=] {
          for (int64_t index = begin; index < end; ++index) output[index] = start + static_cast<T>(index) * delta;
        };
        std::is_integral_v<T> ? with_widest_vectors(fill) : fill();
      });
    });
  });
}

KernelPtr make_dimensions(const Attributes& attributes) {
  std::vector<std::vector<Dims>> items;
  for (const Attribute& item : attributes["items"].list()) {
    items.emplace_back();
    for (const Attribute& term : item.list()) items.back().push_back(term.dims());
  }
  const Dims shape = attributes.integer("scalar", 0) ? Dims() : Dims{static_cast<int64_t>(items.size())};
  check(shape.product() == static_cast<int64_t>(items.size()), "scalar=1 requires 1 item; got ", items.size());
  return make_function_kernel(Layout::any, Layout::any, [items, shape](Call& call) {
    call.output() = Tensor::zeros(DType::i64, shape);
    int64_t* output = call.output().data<int64_t>();
    for (const std::vector<Dims>& terms : items) {
      for (const Dims& term : terms) {
        int64_t product = term[0];
        for (int index = 1; index + 1 < term.size(); index += 2)
          product *= call.input(term[index]).dim(term[index + 1]);
        *output += product;
      }
      ++output;
    }
  });
}

static const KernelFactory factories[] = {{"shape", make_shape},
                                          {"size", make_size},
                                          {"constant_of_shape", make_constant_of_shape},
                                          {"range", make_range},
                                          {"dimensions", make_dimensions}};

}  // namespace opweld
