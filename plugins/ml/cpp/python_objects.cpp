#include "python_objects.h"

#include <algorithm>
#include <vector>

namespace ml {
namespace {

py::array to_dense_strings(py::handle input) {
  py::array strings = py::array::ensure(input, py::array::c_style);
  if (!strings || strings.dtype().kind() != 'O')
    throw py::type_error(py::str("the input must have dtype object; got {}").format(input.attr("dtype")));
  return strings;
}

// As in ONNX Runtime, other objects are converted with str(): pandas uses NaN or None for missing text, and converters
// write "nan" and "None".
py::str get_string(const py::array& strings, py::ssize_t index) {
  return py::reinterpret_borrow<py::object>(static_cast<PyObject* const*>(strings.data())[index]);
}

int64_t find_string(const py::dict& indices, const py::str& text, int64_t default_index) {
  PyObject* position = PyDict_GetItemWithError(indices.ptr(), text.ptr());
  if (!position && PyErr_Occurred()) throw py::error_already_set();
  return position ? PyLong_AsLongLong(position) : default_index;
}

// Calls visit(index, text, position).
template <class Visit>
void for_each_string(const py::dict& indices, const py::array& input, Visit visit) {
  const py::array strings = to_dense_strings(input);
  for (py::ssize_t index = 0, size = strings.size(); index < size; ++index) {
    const py::str text = get_string(strings, index);
    visit(index, text, find_string(indices, text, -1));
  }
}

std::vector<py::ssize_t> get_shape(const py::array& array) { return {array.shape(), array.shape() + array.ndim()}; }

}  // namespace

py::array_t<int64_t> find_strings(const py::dict& indices, const py::array& strings) {
  py::array_t<int64_t> result(get_shape(strings));
  int64_t* found = result.mutable_data();
  for_each_string(indices, strings, [&](int64_t index, const py::str&, int64_t position) { found[index] = position; });
  return result;
}

py::array_t<float> encode_one_hot(const py::dict& indices, int64_t width, bool allows_unknown,
                                  const py::array& strings) {
  std::vector<py::ssize_t> shape = get_shape(strings);
  shape.push_back(width);
  py::array_t<float> result(std::move(shape));
  float* rows = result.mutable_data();
  std::fill_n(rows, result.size(), 0.f);
  for_each_string(indices, strings, [&](int64_t index, const py::str& text, int64_t position) {
    if (position >= 0) {
      rows[index * width + position] = 1;
    } else if (!allows_unknown) {
      py::set_error(PyExc_KeyError, text);
      throw py::error_already_set();
    }
  });
  return result;
}

py::tuple ColumnFinder::find_strings(const py::tuple& inputs) const {
  std::vector<py::array> arrays;
  for (const py::handle input : inputs) arrays.push_back(to_dense_strings(input));
  py::tuple outputs(lookups_.size());
  size_t output_index = 0;
  for (const auto& [columns, row_shape, strict_encoder] : lookups_) {
    const py::ssize_t row_count = arrays.at(std::get<0>(columns.at(0))).shape(0);
    std::vector<py::ssize_t> shape{row_count};
    shape.insert(shape.end(), row_shape.begin(), row_shape.end());
    py::array_t<int64_t> output(std::move(shape));
    int64_t* target = output.mutable_data();
    for (const auto& [input_index, column_index, table, default_index] : columns) {
      const py::array& strings = arrays.at(input_index);
      const py::ssize_t stride = row_count ? strings.size() / row_count : column_index + 1;
      if (strings.shape(0) != row_count || column_index >= stride)
        throw py::value_error(py::str("expected an input of {} rows and at least {} columns; got shape {}")
                                  .format(row_count, column_index + 1, strings.attr("shape")));
      for (py::ssize_t row = 0; row < row_count; ++row) {
        const py::str text = get_string(strings, row * stride + column_index);
        const int64_t index = find_string(table, text, default_index);
        if (index < 0 && !strict_encoder.empty()) {
          py::set_error(PyExc_KeyError, py::make_tuple(strict_encoder, text));
          throw py::error_already_set();
        }
        target[row * columns.size()] = index;
      }
      ++target;
    }
    outputs[output_index++] = std::move(output);
  }
  return outputs;
}

py::list make_score_dicts(const py::dict& template_row, const py::tuple& labels, const Array<float>& scores) {
  const size_t width = labels.size();
  if (scores.ndim() < 1 || scores.ndim() > 2 || size_t(scores.shape(scores.ndim() - 1)) != width)
    throw py::value_error(
        py::str("the input must be a vector or a matrix with {} scores per row, 1 per label; got shape {}")
            .format(width, scores.attr("shape")));
  py::list rows(scores.size() / width);
  const float* score = scores.data();
  for (size_t index = 0; index < rows.size(); ++index) {
    PyObject* row = PyDict_Copy(template_row.ptr());
    if (!row) throw py::error_already_set();
    PyList_SET_ITEM(rows.ptr(), index, row);
    for (py::handle label : labels)
      if (PyDict_SetItem(row, label.ptr(), py::float_(*score++).ptr())) throw py::error_already_set();
  }
  return rows;
}

}  // namespace ml
