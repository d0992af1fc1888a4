// IEEE 754 float64 arithmetic in integers, since Metal has none. Only zero and normal numbers
// occur. Each result is rounded to nearest, ties to even, so it has the reference's bits.
#include "integers.h"

namespace tokensampler {

TS_CONSTANT u32 FLOAT64_DIGITS = 53;
TS_CONSTANT u32 FLOAT32_DIGITS = 24;

// digits * 2^exponent. After rounding, `digits` is 0 or has the format's full length.
struct Float64 {
  u64 digits;
  int exponent;
  bool negative;
};

// A caller that has dropped digits sets the lowest bit, well below those that are kept, so that a
// value just above a tie is not rounded as a tie.
TS_FUNCTION Float64 rounded(Float64 x, u32 length) {
  const int excess = int(bit_length(x.digits)) - int(length);
  x.exponent += excess;
  if (excess <= 0) {
    x.digits <<= -excess;
    return x;
  }
  const u64 midway = u64(1) << (excess - 1), rest = x.digits & (2 * midway - 1);
  x.digits >>= excess;
  if (rest + (x.digits & 1) > midway) x.digits += 1;
  if (x.digits >> length != 0) {
    x.digits /= 2;
    x.exponent += 1;
  }
  return x;
}

TS_FUNCTION Float64 float64_of(u64 digits, int exponent, bool negative) {
  const Float64 x = {digits, exponent, negative};
  return rounded(x, FLOAT64_DIGITS);
}

TS_FUNCTION Float64 from_bits(u64 bits) {
  const u64 leading_one = u64(1) << (FLOAT64_DIGITS - 1);
  const int biased = int(bits >> (FLOAT64_DIGITS - 1) & 0x7FF);
  const u64 digits = biased == 0 ? u64(0) : leading_one + bits % leading_one;
  return float64_of(digits, biased - 1023 - int(FLOAT64_DIGITS - 1), bits >> 63 != 0);
}

TS_FUNCTION float to_float32(Float64 x) {
  if (x.digits == 0) return 0.0f;
  x = rounded(x, FLOAT32_DIGITS);
  const u32 fraction_bits = FLOAT32_DIGITS - 1, biased = u32(x.exponent + int(fraction_bits) + 127);
  return float_of((x.negative ? 1u << 31 : 0u) | biased << fraction_bits |
                  u32(x.digits) % (1u << fraction_bits));
}

TS_FUNCTION Float64 plus(Float64 a, Float64 b) {
  if (a.digits == 0 || b.digits == 0) return a.digits == 0 ? b : a;
  const bool a_leads = a.exponent != b.exponent ? a.exponent > b.exponent : a.digits > b.digits;
  const Float64 large = a_leads ? a : b, small = a_leads ? b : a;
  const int guard = 9, gap = lesser(large.exponent - small.exponent, 63);
  const u64 whole = small.digits << guard, base = large.digits << guard;
  const u64 aligned = whole >> gap | (whole >> gap << gap != whole ? 1u : 0u);
  return float64_of(a.negative == b.negative ? base + aligned : base - aligned,
                    large.exponent - guard, large.negative);
}

TS_FUNCTION Float64 times(Float64 a, Float64 b) {
  const int spare = 64 - int(FLOAT64_DIGITS);
  const u64 x = a.digits << spare, y = b.digits << spare;
  return float64_of(mulhi64(x, y) | (x * y != 0 ? 1u : 0u),
                    a.exponent + b.exponent - 2 * spare + 64, a.negative != b.negative);
}

TS_FUNCTION Float64 over(Float64 a, Float64 b) {
  const int length = int(FLOAT64_DIGITS) + 3;
  u64 quotient = 0, rest = a.digits;
  for (int digit = 0; digit < length; ++digit) {
    quotient = 2 * quotient + (rest >= b.digits ? 1u : 0u);
    rest = 2 * (rest >= b.digits ? rest - b.digits : rest);
  }
  return float64_of(2 * quotient + (rest != 0 ? 1u : 0u), a.exponent - b.exponent - length,
                    a.negative != b.negative);
}

// The float64s in the table `numbers`, which sequence.py writes.
TS_CONSTANT u32 NUMBER_TWICE_LOG2_E = 0;
TS_CONSTANT u32 NUMBER_LN_2 = 1;
TS_CONSTANT u32 NUMBER_LOG2_SLACK = 2;
TS_CONSTANT u32 NUMBER_SERIES = 3;  // 1/21, 1/19, ..., 1
TS_CONSTANT u32 SERIES_TERMS = 11;

// As log2 in reference/arithmetic.py, for x above 0.
TS_FUNCTION Float64 logarithm(Float64 x, const TS_DEVICE u64* numbers) {
  const int doubled = x.digits < u64(3) << (FLOAT64_DIGITS - 2) ? 1 : 0;
  const int whole = x.exponent + int(FLOAT64_DIGITS) - doubled;
  const Float64 mantissa = {x.digits, x.exponent - whole, false};
  const Float64 z =
      over(plus(mantissa, float64_of(1, 0, true)), plus(mantissa, float64_of(1, 0, false)));
  const Float64 square = times(z, z);
  Float64 series = {0, 0, false};
  for (u32 term = 0; term < SERIES_TERMS; ++term) {
    series = plus(times(series, square), from_bits(numbers[NUMBER_SERIES + term]));
  }
  return plus(float64_of(u64(whole < 0 ? -whole : whole), 0, whole < 0),
              times(times(from_bits(numbers[NUMBER_TWICE_LOG2_E]), z), series));
}

}  // namespace tokensampler
