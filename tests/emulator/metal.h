// The part of the Metal Shading Language that our kernels may use. What is not declared here does
// not compile, which rules out library maths, 64-bit atomics and SIMD-group operations (which the
// virtual GPU of a CI runner may lack). The type check reads this file too, as C++ for OpenCL.
#pragma once

#include "thread.h"

typedef unsigned short ushort;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;
typedef ulong uint64_t;

// Storage only: kernels decode these from their bits.
struct float16_t {
  ushort bits;
};
struct bfloat16_t {
  ushort bits;
};

namespace metal {

enum class mem_flags { mem_threadgroup };  // nothing is passed through device memory in a group
enum memory_order { memory_order_relaxed };

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { emulator::barrier(line); }

// As in Metal, these are overloads, so that arguments of mixed types are ambiguous.
#define EMULATOR_ORDERED(T)                        \
  inline T min(T a, T b) { return b < a ? b : a; } \
  inline T max(T a, T b) { return a < b ? b : a; }
EMULATOR_ORDERED(int)
EMULATOR_ORDERED(uint)
EMULATOR_ORDERED(long)
EMULATOR_ORDERED(ulong)
EMULATOR_ORDERED(float)

inline float rint(float x) { return __builtin_rintf(x); }
inline uint clz(uint x) { return uint(x ? __builtin_clz(x) : 32); }
inline uint mulhi(uint a, uint b) { return uint(ulong(a) * b >> 32); }

template <typename To, typename From>
inline To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

struct atomic_uint {
  uint value;
};

// Loads and stores are plain, so that ThreadSanitizer sees a missing barrier around them.
inline uint atomic_load_explicit(const THREADGROUP atomic_uint* at, memory_order) {
  return at->value;
}
inline void atomic_store_explicit(THREADGROUP atomic_uint* at, uint value, memory_order) {
  at->value = value;
}
inline uint atomic_fetch_add_explicit(THREADGROUP atomic_uint* at, uint value, memory_order) {
  return __atomic_fetch_add(&at->value, value, __ATOMIC_RELAXED);
}
inline uint atomic_fetch_max_explicit(THREADGROUP atomic_uint* at, uint value, memory_order) {
  uint old = __atomic_load_n(&at->value, __ATOMIC_RELAXED);
  if (old < value) __atomic_store_n(&at->value, value, __ATOMIC_RELAXED);  // no fiber intervenes
  return old;
}

}  // namespace metal

using namespace metal;  // as MLX's preamble does
