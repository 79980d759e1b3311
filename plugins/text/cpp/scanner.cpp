// Runs the lazy DFA of automaton.py on Python strings, for leftmost-longest matches.
#include "scanner.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace py = pybind11;

namespace {

constexpr Py_UCS4 kAsciiCount = 128, kEndOfText = 0x110000;
constexpr int32_t kNoTransition = -1;
constexpr size_t kMaxWideTransitions = 1 << 18;
// Restarting the DFA at each position can take quadratic time. A text that exceeds this is left to RE2.
constexpr Py_ssize_t kMaxReadsPerCharacter = 32;

struct Text {
  explicit Text(py::handle text) : object(text.ptr()) {
    if (!PyUnicode_Check(object)) throw py::type_error(py::str("text must be a str; got {!r}").format(text));
    length = PyUnicode_GetLength(object);
    kind = PyUnicode_KIND(object);
    data = PyUnicode_DATA(object);
    remaining_reads = (length + 1) * kMaxReadsPerCharacter;
  }

  Py_UCS4 operator[](Py_ssize_t index) const { return index < length ? PyUnicode_READ(kind, data, index) : kEndOfText; }

  void append_substring(py::list& tokens, Py_ssize_t start, Py_ssize_t end) const {
    const auto token = py::reinterpret_steal<py::object>(PyUnicode_Substring(object, start, end));
    if (!token) throw py::error_already_set();
    tokens.append(token);
  }

  PyObject* object;
  Py_ssize_t length, remaining_reads;  // negative once the scanner has given up
  int kind;
  const void* data;
};

// Each method returns None where the DFA is too large or too slow for the text.
class Scanner {
 public:
  explicit Scanner(py::function compute_transition) : compute_transition_(std::move(compute_transition)) {}

  py::object find_matches(py::handle source, Py_ssize_t min_length) {
    Text text(source);
    py::list tokens;
    for (Py_ssize_t start = 0; start < text.length && text.remaining_reads >= 0;) {
      const Py_ssize_t end = find_match_end(text, start);
      const bool is_token = end > start && end - start >= min_length;
      if (is_token) text.append_substring(tokens, start, end);
      start = is_token ? end : start + 1;
    }
    return text.remaining_reads < 0 ? py::none() : py::object(tokens);
  }

  // Splits each of `sources`. An empty match removes the character after it.
  py::object split_at_matches(const py::list& sources, Py_ssize_t min_length) {
    py::list tokens;
    for (const py::handle source : sources) {
      Text text(source);
      Py_ssize_t first = 0;
      for (Py_ssize_t start = 0; start < text.length && text.remaining_reads >= 0; ++start)
        if (const Py_ssize_t end = find_match_end(text, start); end >= 0) {
          if (start - first >= min_length) text.append_substring(tokens, first, start);
          first = std::max(end, start + 1);
          start = first - 1;
        }
      if (text.remaining_reads < 0) return py::none();
      if (text.length - first >= min_length) text.append_substring(tokens, first, text.length);
    }
    return tokens;
  }

  py::object is_full_match(py::handle source) {
    Text text(source);
    const bool is_match = find_match_end(text, 0) == text.length;
    return text.remaining_reads < 0 ? py::none() : py::object(py::bool_(is_match));
  }

 private:
  // By the kind of the previous character: none, a newline, a word character, or another.
  static int32_t get_start_state(const Text& text, Py_ssize_t start) {
    if (start == 0) return 1;
    const Py_UCS4 previous = text[start - 1];
    const bool is_word = (previous | 32) - 'a' < 26 || previous - '0' < 10 || previous == '_';
    return previous == '\n' ? 2 : is_word ? 3 : 4;
  }

  // Returns the end of the longest match at `start`, or -1.
  Py_ssize_t find_match_end(Text& text, Py_ssize_t start) {
    Py_ssize_t end = -1, index = start;
    for (int32_t state = get_start_state(text, start); state != 0; ++index) {
      const Py_UCS4 character = text[index];
      const size_t slot = size_t(state) * kAsciiCount + character;
      int32_t transition = character < kAsciiCount && slot < ascii_.size() ? ascii_[slot] : kNoTransition;
      if (transition == kNoTransition) transition = find_transition(state, character);
      if (transition == kNoTransition) return text.remaining_reads = -1;
      if (transition & 1) end = index;
      state = transition >> 1;
    }
    text.remaining_reads -= index - start;
    return end;
  }

  // Other threads may change the tables during the Python call, so no reference into them outlives it.
  int32_t find_transition(int32_t state, Py_UCS4 character) {
    const uint64_t key = uint64_t(state) << 32 | character;
    if (const auto found = wide_.find(key); found != wide_.end()) return found->second;
    const auto text = py::reinterpret_steal<py::object>(character == kEndOfText ? PyUnicode_New(0, 0)
                                                                                : PyUnicode_FromOrdinal(character));
    if (!text) throw py::error_already_set();
    const auto transition = compute_transition_(state, text).cast<int32_t>();
    if (character < kAsciiCount) {
      ascii_.resize(std::max<size_t>(ascii_.size(), (state + 1) * kAsciiCount), kNoTransition);
      return ascii_[state * kAsciiCount + character] = transition;
    }
    if (wide_.size() == kMaxWideTransitions) wide_.clear();
    return wide_[key] = transition;
  }

  py::function compute_transition_;
  std::vector<int32_t> ascii_;                  // [state, character]
  std::unordered_map<uint64_t, int32_t> wide_;  // by state and any other character
};

}  // namespace

void bind_scanner(py::module_& module) {
  py::class_<Scanner>(module, "Scanner")
      .def(py::init<py::function>())
      .def("find_matches", &Scanner::find_matches)
      .def("split_at_matches", &Scanner::split_at_matches)
      .def("is_full_match", &Scanner::is_full_match);
}
