// What a kernel's entry point gets from the scheduler. The fields have Metal's attribute names.
#pragma once

typedef unsigned char uchar;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef __SIZE_TYPE__ size_t;

struct uint3 {
  uint x, y, z;
};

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

void barrier(int line);
#ifndef __OPENCL_CPP_VERSION__
void enter(void* const* buffers, Thread thread);  // generated for each kernel
const Thread& self();
void share(void* memory, size_t size);  // follows each threadgroup variable
#endif

}  // namespace emulator
