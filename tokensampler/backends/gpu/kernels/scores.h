// Scores and ranks, as in reference/arithmetic.py. Scores are classified and compared by
// their bits, since a GPU may flush denormals. The launch sets FORMAT and TILE_BITS.
#include "integers.h"

namespace tokensampler {

TS_CONSTANT u32 FORMAT_FLOAT32 = 0;
TS_CONSTANT u32 FORMAT_FLOAT16 = 1;  // and otherwise bfloat16

TS_CONSTANT u32 SIGN_BIT = 0x80000000u;
TS_CONSTANT u32 PLUS_INFINITY = 0x7F800000u;
TS_CONSTANT u32 MINUS_INFINITY = SIGN_BIT | PLUS_INFINITY;
TS_CONSTANT u32 FRACTION_BITS = 23;
TS_CONSTANT u32 LEAST_NORMAL = 1u << FRACTION_BITS;
TS_CONSTANT int EXPONENT_BIAS = 127;

// A group works on one tile of a row. Each lane has every THREADS-th score of it.
TS_CONSTANT u32 TILE_SIZE = 1u << TILE_BITS;
TS_CONSTANT u32 LANE_SIZE = TILE_SIZE / THREADS;

TS_FUNCTION u32 id_in(u32 part, u32 lane, u32 step) {
  return part * TILE_SIZE + step * THREADS + lane;
}

TS_FUNCTION float power_of_two(int exponent) {
  return float_of(u32(exponent + EXPONENT_BIAS) << FRACTION_BITS);
}

TS_FUNCTION u32 widen_float16(u32 bits) {
  const u32 sign = (bits & 0x8000u) << 16, magnitude = bits & 0x7FFFu;
  if (magnitude >= 0x7C00u) return sign | PLUS_INFINITY | magnitude << 13;
  if (magnitude < 0x0400u) return sign | bits_of(float(magnitude) * power_of_two(-24));
  return sign | ((magnitude << 13) + (u32(EXPONENT_BIAS - 15) << FRACTION_BITS));
}

struct Scores {
  const TS_DEVICE u8* bytes;
  u32 width;
  u32 size;  // ids from here on are padding
};

template <typename T>
TS_FUNCTION Scores scores_of(Entry<T> entry, u32 vocab_size) {
  const Scores scores = {reinterpret_cast<const TS_DEVICE u8*>(entry.values), entry.width,
                         lesser(entry.width, vocab_size)};
  return scores;
}

// The bits of a score as a float32.
TS_FUNCTION u32 read_score(Scores scores, u32 id) {
  if (id >= scores.size) return MINUS_INFINITY;
  if (FORMAT == FORMAT_FLOAT32) return reinterpret_cast<const TS_DEVICE u32*>(scores.bytes)[id];
  const u32 bits = reinterpret_cast<const TS_DEVICE u16*>(scores.bytes)[id];
  return FORMAT == FORMAT_FLOAT16 ? widen_float16(bits) : bits << 16;
}

TS_FUNCTION bool is_nan(u32 bits) { return (bits & ~SIGN_BIT) > PLUS_INFINITY; }
TS_FUNCTION bool is_masked(u32 bits) { return bits == MINUS_INFINITY || is_nan(bits); }

// Keys are unsigned integers in the order of the scores, with -0 equal to +0.
TS_CONSTANT u32 MASKED_KEY = 0;
TS_CONSTANT u32 LOWEST_KEY = SIGN_BIT - PLUS_INFINITY + 1;
TS_CONSTANT u32 INFINITE_KEY = SIGN_BIT + PLUS_INFINITY;

TS_FUNCTION u32 rank_key(u32 bits) {
  if (is_masked(bits)) return MASKED_KEY;
  return bits >= SIGN_BIT ? SIGN_BIT - (bits - SIGN_BIT) : SIGN_BIT + bits;
}

TS_FUNCTION float score_of(u32 key) {
  return float_of(key < SIGN_BIT ? SIGN_BIT + (SIGN_BIT - key) : key - SIGN_BIT);
}

// A rank is a key and an id in one integer, greater for the better token. A cut is the least rank
// that survives.
TS_CONSTANT u32 ID_BITS = 24;
TS_CONSTANT u32 LAST_ID = (1u << ID_BITS) - 1;

TS_FUNCTION u64 rank_of(u32 key, u32 id) { return u64(key) << ID_BITS | u64(LAST_ID - id); }
TS_FUNCTION u32 key_of(u64 rank) { return u32(rank >> ID_BITS); }
TS_FUNCTION u32 id_of(u64 rank) { return LAST_ID - (u32(rank) & LAST_ID); }
TS_FUNCTION u64 cut_at(u32 key) { return rank_of(key, LAST_ID); }
TS_FUNCTION u64 read_rank(Scores scores, u32 id) {
  return rank_of(rank_key(read_score(scores, id)), id);
}

}  // namespace tokensampler
