// The usual call in one step. After a pass over a long row little of Python is left in the cache,
// and NumPy's own C API touches far less of it than the buffer protocol and numpy.empty do.

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

#include <atomic>
#include <optional>
#include <string>

#include "binding/plan.h"

namespace tokensampler {
namespace {

namespace nb = nanobind;

// `is_read` says that the array comes from Framework.read, where uint16 stands for bfloat16.
std::optional<Scores> scores_of(nb::handle object, bool is_read) {
  if (!PyArray_CheckExact(object.ptr())) return std::nullopt;
  auto* const array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const int rank = PyArray_NDIM(array), type = PyArray_TYPE(array);
  if (rank == 0 || !PyArray_ISNOTSWAPPED(array)) return std::nullopt;
  if (type != NPY_FLOAT32 && type != NPY_FLOAT16 && !(is_read && type == NPY_UINT16)) {
    return std::nullopt;
  }
  const Format format = type == NPY_FLOAT32   ? Format::kFloat32
                        : type == NPY_FLOAT16 ? Format::kFloat16
                                              : Format::kBfloat16;
  const Scores scores = {PyArray_BYTES(array), format, rank, PyArray_DIMS(array),
                         PyArray_STRIDES(array)};
  if (scores.width() == 0 || scores.width() >= kVocabularyLimit) return std::nullopt;
  return scores;
}

// Draws with the plan's own settings and streams 0, 1, 2, ... Returns the tokens if all rows are
// sound. If not, scores that were read give (tokens, status as bytes); anything else gives None.
nb::object sample(const Plan& plan, nb::handle array, uint64_t seed, uint64_t position,
                  bool is_read) {
  const std::optional<Scores> scores = scores_of(array, is_read);
  if (!scores || plan.settings.size() != plan.steps.size() * kSettingsPerStep) return nb::none();
  nb::object tokens = nb::steal(PyArray_SimpleNew(scores->rank - 1, scores->shape, NPY_INT64));
  if (!tokens) throw nb::python_error();
  std::string status(scores->rows(), '\0');  // a short string takes no allocation

  const uint64_t key[] = {seed, 0, position};
  Job job = {plan.steps, {}, {}};
  job.batch.scores = *scores;
  job.batch.settings = {plan.settings.data(), 1, plan.settings.size()};
  job.batch.keys = {key, 1, 3};
  job.batch.number_streams = true;
  job.outcome.token =
      static_cast<int64_t*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(tokens.ptr())));
  job.outcome.status = reinterpret_cast<uint8_t*>(status.data());
  {
    const nb::gil_scoped_release unlocked;
    run(job);
  }
  if (status.find_first_not_of('\0') != status.npos) {
    if (!is_read) return nb::none();
    return nb::make_tuple(tokens, nb::bytes(status.data(), status.size()));
  }
  if (is_read) return tokens;
  return nb::steal(PyArray_Return(reinterpret_cast<PyArrayObject*>(tokens.release().ptr())));
}

// A sampler's position. Threads can share it, for less than a Python lock costs.
struct Counter {
  std::atomic<uint64_t> next{0};

  uint64_t take() { return next++; }

  // Undoes take(), unless another thread has moved on.
  void give_back(uint64_t position) {
    uint64_t expected = position + 1;
    next.compare_exchange_strong(expected, position);
  }
};

}  // namespace

void bind_shortcut(nb::module_& module) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  module.def("sample", &sample);
  nb::class_<Counter>(module, "Counter")
      .def(nb::init<>())
      .def("take", &Counter::take)
      .def("give_back", &Counter::give_back)
      .def_prop_rw(
          "next", [](const Counter& counter) { return counter.next.load(); },
          [](Counter& counter, uint64_t position) { counter.next = position; });
}

}  // namespace tokensampler
