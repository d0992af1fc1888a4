#include "binding/history.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "binding/numpy.h"
#include "core/plan.h"

namespace tokensampler {
namespace {

using namespace nb::literals;
using Loan = SharedHistory::Loan;

void check(int64_t token) {
  if (uint64_t(token) >= kVocabularyLimit)
    throw nb::value_error("an id must be from 0 to 2^24 - 1");
}

void append(SharedHistory& shared, int64_t token) { check(token), Loan(shared)->append(token); }

void extend(SharedHistory& shared, const Tokens& tokens) {
  std::for_each(tokens.begin(), tokens.end(), check);
  const Loan history(shared);
  for (const int64_t token : tokens) history->append(token);
}

void truncate(SharedHistory& shared, size_t size) {
  const Loan history(shared);
  history->truncate(std::min(size, history->tokens().size()));
}

nb::object array(SharedHistory& shared, size_t start) {
  const Loan history(shared);
  const Tokens& tokens = history->tokens();
  const npy_intp size = tokens.size() - std::min(start, tokens.size());
  int64_t* items;
  nb::object result = new_array(1, &size, items);
  std::copy(tokens.end() - size, tokens.end(), items);
  return result;
}

// The index after each occurrence of the pattern. Only the tokens that are new are searched.
nb::object ends_of(SharedHistory& shared, const std::vector<int32_t>& pattern) {
  if (pattern.empty()) throw nb::value_error("a pattern must have an id");
  const Loan history(shared);
  const std::vector<size_t>& ends = history->ends_of(pattern);
  const npy_intp size = ends.size();
  int64_t* items;
  nb::object result = new_array(1, &size, items);
  std::copy(ends.begin(), ends.end(), items);
  return result;
}

}  // namespace

void bind_history(nb::module_& module) {
  nb::class_<SharedHistory>(module, "History", "Token ids, and what the steps keep about them.")
      .def(nb::init<>())
      .def("append", &append)
      .def("extend", &extend)
      .def("truncate", &truncate)
      .def("__len__", [](SharedHistory& shared) { return Loan(shared)->tokens().size(); })
      .def("ends_of", &ends_of, "pattern"_a,
           nb::sig("def ends_of(self, pattern: collections.abc.Sequence[int]) "
                   "-> numpy.typing.NDArray[numpy.int64]"))
      .def("array", &array, "start"_a = 0,
           nb::sig("def array(self, start: int = 0) -> numpy.typing.NDArray[numpy.int64]"));
}

}  // namespace tokensampler
