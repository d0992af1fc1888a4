// All that the kernels know of Metal. They are plain C++14 over these few names.

// Weights must have the CPU's bits, so no multiply may be fused with an add. The compiler of
// macOS 14 may know only the second spelling.
#pragma METAL fp contract(off)
#pragma clang fp contract(off)

#define TS_DEVICE device       // memory that every group sees
#define TS_SHARED threadgroup  // memory of one group
#define TS_OWN thread          // memory of one thread
#define TS_SHAPE constant      // the memory that holds a table's shape
#define TS_GROUP_VARIABLE threadgroup
#define TS_CONSTANT constant constexpr
#define TS_FUNCTION inline

namespace tokensampler {

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef long i64;
typedef metal::atomic_uint Atomic;

TS_FUNCTION u32 bits_of(float value) { return as_type<u32>(value); }
TS_FUNCTION float float_of(u32 bits) { return as_type<float>(bits); }
TS_FUNCTION float round_to_even(float value) { return metal::rint(value); }
TS_FUNCTION u32 leading_zeros(u32 value) { return metal::clz(value); }

TS_FUNCTION void sync_group() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

TS_FUNCTION u32 read_counter(TS_SHARED Atomic* counter) {
  return metal::atomic_load_explicit(counter, metal::memory_order_relaxed);
}
TS_FUNCTION void set_counter(TS_SHARED Atomic* counter, u32 value) {
  metal::atomic_store_explicit(counter, value, metal::memory_order_relaxed);
}
TS_FUNCTION void raise_counter(TS_SHARED Atomic* counter, u32 value) {
  metal::atomic_fetch_max_explicit(counter, value, metal::memory_order_relaxed);
}
// Returns the value before.
TS_FUNCTION u32 add_to_counter(TS_SHARED Atomic* counter, u32 amount) {
  return metal::atomic_fetch_add_explicit(counter, amount, metal::memory_order_relaxed);
}

}  // namespace tokensampler
