// Exponents and weights, as in reference/arithmetic.py.
#include "scores.h"

namespace tokensampler {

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
