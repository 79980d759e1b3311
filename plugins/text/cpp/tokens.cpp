// The inner loops over characters and tokens. They read Python strings, and so require the GIL.
#include <pybind11/numpy.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "scanner.h"

namespace py = pybind11;

namespace {

constexpr Py_UCS4 kFirstNonAscii = 128;

enum : char { kCanStart = 1, kCanContinue = 2, kIsWord = 4 };

// Returns the maximal runs of at least `min_length` characters, optionally delimited by word boundaries.
// `table` has the flags of each character, and its last byte covers all non-ASCII characters.
py::list find_runs(const py::bytes& table, Py_ssize_t min_length, bool boundary_before, bool boundary_after,
                   py::handle text) {
  if (!PyUnicode_Check(text.ptr())) throw py::type_error(py::str("text must be a str; got {!r}").format(text));
  if (PyBytes_GET_SIZE(table.ptr()) <= kFirstNonAscii || min_length < 1)
    throw py::value_error(
        py::str("expected 129 table bytes and min_length >= 1; got {} and {}").format(py::len(table), min_length));
  const char* flags = PyBytes_AS_STRING(table.ptr());
  const Py_ssize_t length = PyUnicode_GetLength(text.ptr());
  const int kind = PyUnicode_KIND(text.ptr());
  const void* data = PyUnicode_DATA(text.ptr());
  const auto has_flag = [&](Py_ssize_t index, char flag) {
    return index >= 0 && index < length && (flags[std::min(PyUnicode_READ(kind, data, index), kFirstNonAscii)] & flag);
  };
  const auto is_boundary = [&](Py_ssize_t index) { return has_flag(index - 1, kIsWord) != has_flag(index, kIsWord); };
  py::list runs;
  for (Py_ssize_t start = 0, end; start < length; start = end) {
    end = start + 1;
    if (!has_flag(start, kCanStart) || (boundary_before && !is_boundary(start))) continue;
    while (has_flag(end, kCanContinue)) ++end;
    Py_ssize_t last = end;
    while (boundary_after && last > start && !is_boundary(last)) --last;
    if (last - start < min_length) continue;  // a later start in this run would give a shorter token
    end = last;
    const auto run = py::reinterpret_steal<py::object>(PyUnicode_Substring(text.ptr(), start, end));
    if (!run) throw py::error_already_set();
    runs.append(run);
  }
  return runs;
}

// A trie of n-grams. A token's id is the index of its unigram's node.
class NGramCounter {
 public:
  NGramCounter(int64_t column_count, int64_t max_skip_count, bool is_summed)
      : column_count_(column_count), max_skip_count_(max_skip_count), is_summed_(is_summed) {}

  void add_ngram(const py::list& ngram, int64_t column, float weight) {
    if (ngram.empty() || column < 0 || column >= column_count_)
      throw py::value_error(py::str("expected a nonempty n-gram and a column in [0, {}); got {} and {}")
                                .format(column_count_, ngram, column));
    int32_t prefix = kUnknown;
    for (py::handle token : ngram) {
      int32_t id = find_token_id(token);
      if (id == kUnknown) token_ids_[token] = id = add_node();
      if (prefix != kUnknown) {
        nodes_[prefix].has_children = true;
        const auto [edge, is_new] = edges_.try_emplace(make_edge_key(prefix, id));
        id = is_new ? edge->second = add_node() : edge->second;
      }
      prefix = id;
    }
    nodes_[prefix].column = column;
    nodes_[prefix].weight = weight;
  }

  // `rows` yields a token list per row. A lazy iterable lets each list be freed while it is still in cache.
  py::array_t<float> count_ngrams(const py::iterable& rows, int64_t row_count) const {
    py::array_t<float> counts({row_count, column_count_});
    float *row_counts = counts.mutable_data(), *const end = row_counts + counts.size();
    std::vector<int32_t> token_ids;
    for (py::handle row : rows) {
      if (row_counts == end) break;
      token_ids.clear();
      for (py::handle token : row.cast<py::list>()) token_ids.push_back(find_token_id(token));
      std::fill_n(row_counts, column_count_, 0.f);
      count_row(token_ids, row_counts);
      row_counts += column_count_;
    }
    std::fill(row_counts, end, 0.f);
    return counts;
  }

 private:
  static constexpr int32_t kUnknown = -1;

  struct TrieNode {
    int64_t column = kUnknown;
    float weight = 0;
    bool has_children = false;
  };

  static uint64_t make_edge_key(int32_t prefix, int32_t id) { return uint64_t(prefix) << 32 | uint32_t(id); }

  int32_t add_node() {
    nodes_.emplace_back();
    return nodes_.size() - 1;
  }

  int32_t find_token_id(py::handle token) const {
    if (PyObject* id = PyDict_GetItemWithError(token_ids_.ptr(), token.ptr())) return PyLong_AsLong(id);
    if (PyErr_Occurred()) throw py::error_already_set();
    return kUnknown;
  }

  void count_row(const std::vector<int32_t>& token_ids, float* row_counts) const {
    const auto record_ngram = [&](const TrieNode& ngram) {
      if (ngram.column != kUnknown)
        row_counts[ngram.column] = ngram.weight + (is_summed_ ? row_counts[ngram.column] : 0);
    };
    const int64_t length = token_ids.size();
    for (int64_t first = 0; first < length; ++first) {
      if (token_ids[first] == kUnknown) continue;
      record_ngram(nodes_[token_ids[first]]);
      for (int64_t distance = 1; distance - 1 <= max_skip_count_ && first + distance < length; ++distance)
        for (int64_t index = first + distance, prefix = token_ids[first]; index < length && nodes_[prefix].has_children;
             index += distance) {
          const auto edge = edges_.find(make_edge_key(prefix, token_ids[index]));
          if (edge == edges_.end()) break;
          record_ngram(nodes_[prefix = edge->second]);
        }
    }
  }

  int64_t column_count_, max_skip_count_;
  bool is_summed_;
  py::dict token_ids_;
  std::vector<TrieNode> nodes_;
  std::unordered_map<uint64_t, int32_t> edges_;  // (prefix node, next token id) -> child node
};

}  // namespace

PYBIND11_MODULE(_tokens, module) {
  module.def("find_runs", find_runs);
  bind_scanner(module);
  py::class_<NGramCounter>(module, "NGramCounter")
      .def(py::init<int64_t, int64_t, bool>())
      .def("add_ngram", &NGramCounter::add_ngram)
      .def("count_ngrams", &NGramCounter::count_ngrams);
}
