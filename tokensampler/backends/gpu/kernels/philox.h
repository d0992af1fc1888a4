// Random words, as in reference/philox.py.
#include "integers.h"

namespace tokensampler {

// All the randomness of one draw.
struct Key {
  u64 seed;
  u32 stream;
  u64 position;
};

TS_FUNCTION Key key_from(Entry<u64> seeds, Entry<u64> streams, Entry<u64> positions) {
  const Key key = {seed_in(seeds), stream_in(streams), position_in(positions)};
  return key;
}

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
