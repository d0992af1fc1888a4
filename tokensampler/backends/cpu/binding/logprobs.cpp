// Weights as log-probabilities. In NumPy this would take half as long as a whole draw.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cmath>

#include "binding/numpy.h"

namespace tokensampler {
namespace {

using namespace nb::literals;

template <class T>
const T* items(nb::handle object, size_t count) {
  PyArrayObject* const array = as_array(object);
  if (!array || !PyArray_EquivTypenums(PyArray_TYPE(array), kDtype<T>) ||
      !PyArray_ISCARRAY_RO(array) || size_t(PyArray_SIZE(array)) != count) {
    throw nb::value_error("an outcome's array has the wrong size or dtype");
  }
  return static_cast<const T*>(PyArray_DATA(array));
}

float logprob(uint64_t weight, uint64_t mass) {
  return weight ? float(std::log(double(weight) / double(mass))) : -INFINITY;
}

nb::tuple logprobs(nb::handle outcome, size_t count) {
  const nb::object mass_array = outcome.attr(TS_NAME("mass")),
                   ids_array = outcome.attr(TS_NAME("top_ids"));
  PyArrayObject* const masses = as_array(mass_array);
  if (!masses) throw nb::value_error("the outcome has no mass");
  const int rank = PyArray_NDIM(masses);
  const size_t rows = PyArray_SIZE(masses);
  const size_t found = as_array(ids_array) && rows ? PyArray_SIZE(as_array(ids_array)) / rows : 0;
  const uint64_t* const mass = items<uint64_t>(mass_array, rows);
  const uint64_t* const weight = items<uint64_t>(outcome.attr(TS_NAME("weight")), rows);
  const int64_t* const ids = found ? items<int64_t>(ids_array, rows * found) : nullptr;
  const uint64_t* const weights =
      found ? items<uint64_t>(outcome.attr(TS_NAME("top_weights")), rows * found) : nullptr;

  npy_intp shape[NPY_MAXDIMS + 1];
  *std::copy_n(PyArray_DIMS(masses), rank, shape) = count;
  float *chosen, *top;
  int64_t* top_ids;
  float alone;
  const nb::object chosen_array =
      rank ? new_array(rank, shape, chosen) : (chosen = &alone, nb::none());
  const nb::object ids_result = new_array(rank + 1, shape, top_ids);
  const nb::object top_result = new_array(rank + 1, shape, top);
  for (size_t row = 0; row < rows; ++row) {
    chosen[row] = logprob(weight[row], mass[row]);
    for (size_t i = 0; i < count; ++i) {
      const uint64_t own = i < found ? weights[row * found + i] : 0;
      *top_ids++ = own ? ids[row * found + i] : -1;
      *top++ = logprob(own, mass[row]);
    }
  }
  return nb::make_tuple(rank ? chosen_array : new_scalar(alone), ids_result, top_result);
}

}  // namespace

void bind_logprobs(nb::module_& module) {
  module.def("logprobs", &logprobs, "outcome"_a, "count"_a,
             nb::sig("def logprobs(outcome: tokensampler.plan.Outcome, count: int) -> tuple["
                     "numpy.typing.NDArray[numpy.float32], numpy.typing.NDArray[numpy.int64], "
                     "numpy.typing.NDArray[numpy.float32]]"),
             "The token's, and `count` of the best ids with theirs: -1 and -inf past the last.");
}

}  // namespace tokensampler
