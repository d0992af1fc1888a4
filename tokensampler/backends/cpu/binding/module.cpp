#include <nanobind/nanobind.h>

#include "core/threads.h"

namespace tokensampler {
void bind_sampler(nanobind::module_& module);
void bind_shortcut(nanobind::module_& module);
void bind_categorical(nanobind::module_& module);
}  // namespace tokensampler

NB_MODULE(_core, module) {
  using namespace tokensampler;
  nanobind::set_leak_warnings(false);  // a sampler may well live until the interpreter exits
  module.def("thread_limit", &thread_limit);
  module.def("set_thread_limit", &set_thread_limit);
  bind_sampler(module);
  bind_shortcut(module);
  bind_categorical(module);
}
