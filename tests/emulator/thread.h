// What a kernel's entry point gets from the scheduler. The fields have Metal's attribute names.
#pragma once

#define THREADGROUP
#include "metal.h"

namespace emulator {

struct Thread {
  uint3 thread_position_in_grid;
  uint3 thread_position_in_threadgroup;
  uint3 threadgroup_position_in_grid;
  uint3 threadgroups_per_grid;
  uint3 threads_per_grid;
  uint3 threads_per_threadgroup;
  uint thread_index_in_threadgroup;
};

void enter(void* const* buffers, Thread thread);  // generated for each kernel
void share(void* memory, size_t size);            // follows each threadgroup variable

}  // namespace emulator
