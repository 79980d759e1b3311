// The inner loops of the Python kernels that consume strings or produce dicts. They require the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

namespace ml {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

// Returns indices[string] for each string, or -1 if it is absent.
py::array_t<int64_t> find_strings(const py::dict& indices, const py::array& strings);

// One row per string, with a 1 in column indices[string]. An absent string raises KeyError unless `allows_unknown`.
py::array_t<float> encode_one_hot(const py::dict& indices, int64_t width, bool allows_unknown,
                                  const py::array& strings);

// One dict per row of scores. Copying `template_row`, whose keys are the labels, avoids resizing each dict.
py::list make_score_dicts(const py::dict& template_row, const py::tuple& labels, const Array<float>& scores);

// The kernel of FindStrings. Its types mirror those of string_columns.py.
class ColumnFinder {
 public:
  using Column = std::tuple<size_t, py::ssize_t, py::dict, int64_t>;
  using Lookup = std::tuple<std::vector<Column>, std::vector<py::ssize_t>, std::string>;

  explicit ColumnFinder(std::vector<Lookup> lookups) : lookups_(std::move(lookups)) {}

  // Returns an int64 array per lookup. Raises KeyError(strict encoder, text) for a text that such an encoder lacks.
  py::tuple find_strings(const py::tuple& inputs) const;

 private:
  std::vector<Lookup> lookups_;
};

}  // namespace ml
