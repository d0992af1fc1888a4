// Integer arithmetic, as in reference/arithmetic.py.
#include "place.h"

namespace tokensampler {

template <typename T>
TS_FUNCTION T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
TS_FUNCTION T greater(T a, T b) {
  return a < b ? b : a;
}

TS_FUNCTION u64 join(u32 high, u32 low) { return u64(high) << 32 | u64(low); }
TS_FUNCTION u32 high_half(u64 value) { return u32(value >> 32); }
TS_FUNCTION u64 wide_product(u32 a, u32 b) { return u64(a) * u64(b); }

TS_FUNCTION u32 bit_length(u64 value) {
  return high_half(value) != 0 ? 64 - leading_zeros(high_half(value))
                               : 32 - leading_zeros(u32(value));
}

// One table can hold seeds, streams, positions and counts of generated tokens, in this order. One
// of one column has only that.
TS_FUNCTION u64 seed_in(Entry<u64> keys) { return keys.values[0]; }
TS_FUNCTION u32 stream_in(Entry<u64> keys) { return u32(keys.values[lesser(1u, keys.width - 1)]); }
TS_FUNCTION u64 position_in(Entry<u64> keys) { return keys.values[lesser(2u, keys.width - 1)]; }
TS_FUNCTION u64 count_in(Entry<u64> keys) { return keys.values[lesser(3u, keys.width - 1)]; }

// The high 64 bits of a 128-bit product.
TS_FUNCTION u64 mulhi64(u64 a, u64 b) {
  const u64 low = wide_product(u32(a), u32(b));
  const u64 first = wide_product(high_half(a), u32(b)) + high_half(low);
  const u64 second = wide_product(u32(a), high_half(b)) + u32(first);
  return wide_product(high_half(a), high_half(b)) + high_half(first) + high_half(second);
}

}  // namespace tokensampler
