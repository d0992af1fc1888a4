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

// How many of the first ids agree with the history's from `start` on. It stops at anything that is
// not a plain list of integers or an int64 array, which Python then checks as ids that changed.
size_t agreeing(SharedHistory& shared, size_t start, nb::handle ids) {
  const Loan history(shared);
  const Tokens& tokens = history->tokens();
  const auto first = tokens.begin() + std::min(start, tokens.size());
  if (PyArrayObject* const array = as_array(ids)) {
    if (PyArray_NDIM(array) != 1 || !PyArray_ISCARRAY_RO(array)) return 0;
    if (!PyArray_EquivTypenums(PyArray_TYPE(array), NPY_INT64)) return 0;
    const auto* const items = static_cast<const int64_t*>(PyArray_DATA(array));
    return std::mismatch(first, tokens.end(), items, items + PyArray_SIZE(array)).first - first;
  }
  if (!PyList_CheckExact(ids.ptr()) && !PyTuple_CheckExact(ids.ptr())) return 0;
  auto next = first;
  const nb::ft_object_guard unchanging(ids);
  PyObject** const items = PySequence_Fast_ITEMS(ids.ptr());
  for (ptrdiff_t size = PySequence_Fast_GET_SIZE(ids.ptr()); next != tokens.end(); ++next) {
    int overflow;
    if (next - first == size || !PyLong_CheckExact(items[next - first])) break;
    if (PyLong_AsLongLongAndOverflow(items[next - first], &overflow) != *next) break;
  }
  return next - first;
}

}  // namespace

void bind_history(nb::module_& module) {
  nb::class_<SharedHistory>(module, "History", "Token ids, and what the steps keep about them.")
      .def(nb::init<>())
      .def("append", &append)
      .def("extend", &extend)
      .def("truncate", &truncate)
      .def("agreeing", &agreeing, "start"_a, "ids"_a)
      .def("__len__", [](SharedHistory& shared) { return Loan(shared)->tokens().size(); })
      .def("ends_of", &ends_of, "pattern"_a,
           nb::sig("def ends_of(self, pattern: collections.abc.Sequence[int]) "
                   "-> numpy.typing.NDArray[numpy.int64]"))
      .def("array", &array, "start"_a = 0,
           nb::sig("def array(self, start: int = 0) -> numpy.typing.NDArray[numpy.int64]"));
}

}  // namespace tokensampler
