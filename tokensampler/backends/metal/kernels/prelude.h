// All that the other headers know of Metal. They are plain C++14 over these few names.

// Weights must have the CPU's bits, so no multiply may be fused with an add.
#pragma METAL fp contract(off)

#define TS_DEVICE device       // memory that every group sees
#define TS_SHARED threadgroup  // memory of one group
#define TS_CONSTANT constant constexpr
#define TS_FUNCTION inline

namespace tokensampler {

typedef uint u32;
typedef ulong u64;
typedef long i64;
typedef metal::atomic_uint Counter;

TS_CONSTANT u32 THREAD_BITS = 8;
TS_CONSTANT u32 THREADS = 1u << THREAD_BITS;  // in a group; some chips refuse more

// Which thread this is: a lane of the group that works on one part of one row.
struct Place {
  u32 lane, part, row, rows;
};

TS_FUNCTION Place place_of(uint lane, uint3 group, uint3 groups) {
  const Place place = {lane, group.x, group.y, groups.y};
  return place;
}

// One row of a table. A table of m rows serves m equal runs of the rows of scores.
template <typename T>
struct Entry {
  const TS_DEVICE T* values;
  u32 width;
};

template <typename T>
TS_FUNCTION Entry<T> entry_of(Place place, const TS_DEVICE T* table, const constant int* shape) {
  const u32 index = place.row / (place.rows / u32(shape[0]));
  const Entry<T> entry = {table + u64(index) * u64(shape[1]), u32(shape[1])};
  return entry;
}

TS_FUNCTION u32 bits_of(float value) { return as_type<u32>(value); }
TS_FUNCTION float float_of(u32 bits) { return as_type<float>(bits); }
TS_FUNCTION float round_to_even(float value) { return metal::rint(value); }
TS_FUNCTION u32 leading_zeros(u32 value) { return metal::clz(value); }

TS_FUNCTION void sync_group() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

TS_FUNCTION u32 read_counter(TS_SHARED Counter* counter) {
  return metal::atomic_load_explicit(counter, metal::memory_order_relaxed);
}
TS_FUNCTION void set_counter(TS_SHARED Counter* counter, u32 value) {
  metal::atomic_store_explicit(counter, value, metal::memory_order_relaxed);
}
TS_FUNCTION void raise_counter(TS_SHARED Counter* counter, u32 value) {
  metal::atomic_fetch_max_explicit(counter, value, metal::memory_order_relaxed);
}
// Returns the value before.
TS_FUNCTION u32 add_to_counter(TS_SHARED Counter* counter, u32 amount) {
  return metal::atomic_fetch_add_explicit(counter, amount, metal::memory_order_relaxed);
}

}  // namespace tokensampler
