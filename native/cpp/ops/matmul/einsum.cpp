#include "ops/matmul/einsum.h"

#include "ops/matmul/matmul.h"
#include "ops/tensor/elementwise.h"
#include "ops/tensor/reduce.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

constexpr int64_t kEllipsis = -1;

bool has_label(const Dims& labels, int64_t label) { return std::count(labels.begin(), labels.end(), label); }

// The axes of an ellipsis get negative labels, counted from its end as in broadcasting.
Dims expand_ellipsis(const Dims& term, int ellipsis_rank) {
  Dims labels;
  for (int64_t label : term)
    for (int remaining = label == kEllipsis ? ellipsis_rank : 1; remaining > 0; --remaining)
      labels.push_back(label == kEllipsis ? -remaining : label);
  return labels;
}

// A tensor whose axes have distinct labels and sizes other than 1. It broadcasts along all other labels.
struct Term {
  Tensor tensor;
  Dims labels;

  // A label that occurs twice takes the diagonal.
  Term(const Tensor& source, const Dims& source_labels) : tensor(source) {
    tensor.dims = tensor.strides = {};
    for (int axis = 0; axis < source_labels.size(); ++axis) {
      if (const int first =
              std::find(source_labels.begin(), source_labels.end(), source_labels[axis]) - source_labels.begin();
          first < axis)
        check(source.dims[first] == source.dims[axis], "axes ", first, " and ", axis,
              " have the same label and require equal sizes; got the shape ", source.dims);
      if (source.dims[axis] == 1) continue;
      if (has_label(labels, source_labels[axis])) {
        tensor.strides[find_axis(source_labels[axis])] += source.strides[axis];
      } else {
        labels.push_back(source_labels[axis]);
        tensor.dims.push_back(source.dims[axis]);
        tensor.strides.push_back(source.strides[axis]);
      }
    }
  }

  int find_axis(int64_t label) const { return std::find(labels.begin(), labels.end(), label) - labels.begin(); }

  // Returns a view with exactly these axes, which must include all of the term's.
  Tensor permute_to(const Dims& output_labels) const {
    Tensor view = tensor;
    view.dims = view.strides = {};
    for (int64_t label : output_labels) {
      view.dims.push_back(has_label(labels, label) ? tensor.dims[find_axis(label)] : 1);
      view.strides.push_back(has_label(labels, label) ? tensor.strides[find_axis(label)] : 0);
    }
    return view;
  }

  template <class IsNeeded>
  Term sum_unneeded_axes(IsNeeded is_needed) const {
    unsigned axes = 0;
    for (int axis = 0; axis < labels.size(); ++axis) axes |= !is_needed(labels[axis]) << axis;
    return axes ? Term(reduce(tensor, axes, Fold::sum), labels) : *this;
  }
};

template <class IsNeeded>
Term contract_terms(const MatmulBackend& backend, const Term& first, const Term& second, IsNeeded is_needed) {
  const Term a =
      first.sum_unneeded_axes([&](int64_t label) { return is_needed(label) || has_label(second.labels, label); });
  const Term b =
      second.sum_unneeded_axes([&](int64_t label) { return is_needed(label) || has_label(first.labels, label); });
  Dims batch, rows, contracted, columns;
  for (int64_t label : a.labels)
    (!has_label(b.labels, label) ? rows : is_needed(label) ? batch : contracted).push_back(label);
  for (int64_t label : b.labels)
    if (!has_label(a.labels, label)) columns.push_back(label);
  const Dims shared = batch + contracted, all = batch + rows + columns;
  check(a.permute_to(shared).dims == b.permute_to(shared).dims, "axes with the same labels require equal sizes; got ",
        a.permute_to(shared).dims, " and ", b.permute_to(shared).dims);
  if (contracted.empty()) {
    const Tensor x = a.permute_to(all), y = b.permute_to(all);
    return {run_program({{{simd::MapKind::mul, 0, 0}, 0, 1}}, {&x, &y}), all};
  }
  const Dims batches = a.permute_to(batch).dims;
  const int64_t m = a.permute_to(rows).size(), k = a.permute_to(contracted).size(), n = b.permute_to(columns).size();
  const Tensor result = Tensor::empty(DType::f32, batches + Dims{m, n});
  backend.run(result, reshape_tensor(a.permute_to(batch + rows + contracted), batches + Dims{m, k}),
              reshape_tensor(b.permute_to(batch + contracted + columns), batches + Dims{k, n}));
  return {reshape_tensor(result, a.permute_to(batch + rows).dims + b.permute_to(columns).dims), all};
}

}  // namespace

KernelPtr make_einsum(const Attributes& attributes) {
  std::vector<Dims> equation;
  for (const Attribute& term : attributes["terms"].list()) equation.push_back(term.dims());
  return make_function_kernel(
      Layout::strided, Layout::strided, [=, backend = std::make_shared<MatmulBackend>(attributes)](Call& call) {
        check(call.inputs.size() + 1 == equation.size(), "the equation requires ", equation.size() - 1, " inputs; got ",
              call.inputs.size());
        std::vector<Term> terms;
        int max_ellipsis_rank = 0;
        for (size_t index = 0; index < call.inputs.size(); ++index) {
          const Tensor& input = call.input(index);
          const int ellipsis_rank =
              has_label(equation[index], kEllipsis) ? input.rank() + 1 - equation[index].size() : 0;
          const Dims labels = expand_ellipsis(equation[index], ellipsis_rank);
          check(labels.size() == input.rank(), "the equation requires input ", index, " to have rank ", labels.size(),
                "; got the shape ", input.dims);
          terms.emplace_back(input, labels);
          max_ellipsis_rank = std::max(max_ellipsis_rank, ellipsis_rank);
        }
        const Dims output_labels = expand_ellipsis(equation.back(), max_ellipsis_rank);
        size_t next = 1;
        const auto is_needed = [&](int64_t label) {
          const auto uses_label = [=](const Term& term) { return has_label(term.labels, label); };
          return has_label(output_labels, label) || std::any_of(terms.begin() + next, terms.end(), uses_label);
        };
        Term result = terms.at(0);
        while (next < terms.size()) result = contract_terms(*backend, result, terms[next++], is_needed);
        call.output() = result.sum_unneeded_axes(is_needed).permute_to(output_labels);
      });
}

static const KernelFactory einsum("einsum", make_einsum);

}  // namespace opweld
