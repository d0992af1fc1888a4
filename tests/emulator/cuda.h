// The part of CUDA C++ that our kernels may use. What is not declared here does not compile.
#pragma once

#include "thread.h"

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static

#define threadIdx emulator::self().thread_position_in_threadgroup
#define blockIdx emulator::self().threadgroup_position_in_grid
#define gridDim emulator::self().threadgroups_per_grid

inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(line); }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
#define rintf __builtin_rintf
inline int __clz(int x) { return x ? __builtin_clz(unsigned(x)) : 32; }

inline unsigned atomicAdd(unsigned* at, unsigned value) {
  return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
}
inline unsigned atomicMax(unsigned* at, unsigned value) {
  unsigned old = __atomic_load_n(at, __ATOMIC_RELAXED);
  if (old < value) __atomic_store_n(at, value, __ATOMIC_RELAXED);  // no fiber intervenes
  return old;
}
