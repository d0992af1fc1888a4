#define TS_IMPORTS_NUMPY
#include "binding/numpy.h"
#include "core/threads.h"

namespace tokensampler {

void bind_sampler(nb::module_& module);
void bind_history(nb::module_& module);
void bind_logprobs(nb::module_& module);
void bind_mlx_seed(nb::module_& module);
void bind_categorical(nb::module_& module);

namespace {

void raise_if_interrupted() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

}  // namespace
}  // namespace tokensampler

NB_MODULE(_core, module) {
  using namespace tokensampler;
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  // A sampler may live until the interpreter exits, which nanobind would report as a leak.
  nb::set_leak_warnings(false);
  set_interrupt_check(raise_if_interrupted);
  module.def("thread_limit", &thread_limit);
  module.def("set_thread_limit", &set_thread_limit);
  bind_history(module);
  bind_sampler(module);
  bind_logprobs(module);
  bind_mlx_seed(module);
  bind_categorical(module);
}
