// Scores, ranks and weights, as in reference/arithmetic.py. Scores are classified and compared by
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
  const TS_DEVICE unsigned char* bytes;
  u32 width;
  u32 size;  // ids from here on are padding
};

template <typename T>
TS_FUNCTION Scores scores_of(Entry<T> entry, u32 vocab_size) {
  const Scores scores = {reinterpret_cast<const TS_DEVICE unsigned char*>(entry.values),
                         entry.width, lesser(entry.width, vocab_size)};
  return scores;
}

// The bits of a score as a float32.
TS_FUNCTION u32 read_score(Scores scores, u32 id) {
  if (id >= scores.size) return MINUS_INFINITY;
  if (FORMAT == FORMAT_FLOAT32) return reinterpret_cast<const TS_DEVICE u32*>(scores.bytes)[id];
  const u32 bits = reinterpret_cast<const TS_DEVICE unsigned short*>(scores.bytes)[id];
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

// log2 of a token's probability over the top token's. Never decreases with the key.
TS_FUNCTION float exponent_of(u32 key, u32 top_key, float scale) {
  const float difference = score_of(key) - score_of(top_key);
  return difference * scale;
}

// The least key whose exponent is at least `bar`, which is not above 0.
TS_FUNCTION u32 least_key(u32 top_key, float scale, float bar) {
  u32 low = LOWEST_KEY, high = top_key;
  while (low < high) {
    const u32 middle = low + (high - low) / 2;
    if (exponent_of(middle, top_key, scale) >= bar) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

TS_CONSTANT int WEIGHT_BITS = 40;
TS_CONSTANT u64 TOP_WEIGHT = u64(1) << WEIGHT_BITS;
TS_CONSTANT float LOWEST_EXPONENT = -42.0f;

TS_FUNCTION float horner_step(float power, float fraction, u32 coefficient) {
  const float product = power * fraction;
  return product + float_of(coefficient);
}

// round(2^40 * 2^exponent), ties to even.
TS_FUNCTION u64 weight_at(float exponent) {
  if (exponent <= LOWEST_EXPONENT) return 0;
  const float whole = round_to_even(exponent);
  const float fraction = exponent - whole;
  float power = float_of(0x3AADDD0Cu);
  power = horner_step(power, fraction, 0x3C1E7544u);
  power = horner_step(power, fraction, 0x3D635BA9u);
  power = horner_step(power, fraction, 0x3E75FCDEu);
  power = horner_step(power, fraction, 0x3F317215u);
  power = horner_step(power, fraction, 0x3F800000u);
  const float weight = round_to_even(power * power_of_two(int(whole) + WEIGHT_BITS));
  // Converted in two exact parts, since GPUs only emulate 64-bit conversions.
  const u32 high = u32(weight * power_of_two(-20));
  const float high_part = float(high) * power_of_two(20);
  return (u64(high) << 20) + u32(weight - high_part);
}

TS_FUNCTION u64 weight_of(u64 rank, u64 top, float scale) {
  return weight_at(exponent_of(key_of(rank), key_of(top), scale));
}

}  // namespace tokensampler
