// Integer arithmetic and random words, as in reference/arithmetic.py and reference/philox.py.
#include "prelude.h"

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

// The high 64 bits of a 128-bit product.
TS_FUNCTION u64 mulhi64(u64 a, u64 b) {
  const u64 low = wide_product(u32(a), u32(b));
  const u64 first = wide_product(high_half(a), u32(b)) + high_half(low);
  const u64 second = wide_product(u32(a), high_half(b)) + u32(first);
  return wide_product(high_half(a), high_half(b)) + high_half(first) + high_half(second);
}

// All the randomness of one draw.
struct Key {
  u64 seed;
  u32 stream;
  u64 position;
};

// Philox4x32-10. Each counter value gives two words.
TS_FUNCTION u64 random_word(Key key, u32 index) {
  u32 c0 = index / 2, c1 = key.stream, c2 = u32(key.position), c3 = high_half(key.position);
  u32 k0 = u32(key.seed), k1 = high_half(key.seed);
  for (u32 turn = 0; turn < 10; ++turn) {
    const u64 first = wide_product(c0, 0xD2511F53u);
    const u64 second = wide_product(c2, 0xCD9E8D57u);
    c0 = high_half(second) ^ c1 ^ k0;
    c1 = u32(second);
    c2 = high_half(first) ^ c3 ^ k1;
    c3 = u32(first);
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  return index % 2 == 0 ? join(c1, c0) : join(c3, c2);
}

}  // namespace tokensampler
