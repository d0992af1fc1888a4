// Weights and their exact sums: reference/arithmetic.py, operation for operation.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/kernels/simd.h"

namespace tokensampler::TS_ISA {

using Mass = uint64_t;

constexpr int kWeightBits = 40;
constexpr Mass kTopWeight = Mass{1} << kWeightBits;
constexpr float kLowestExponent = -42;
constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;
constexpr double kSlack = 0x1p-20;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

inline uint64_t mulhi(uint64_t a, uint64_t b) { return uint64_t(__uint128_t{a} * b >> 64); }
inline uint64_t share_word(double p) { return uint64_t(p * (1 - kSlack) * 0x1p64); }
inline double limit_factor(double factor) { return std::clamp(factor, 0x1p-63, 0x1p63); }
inline float limit_float(double x) { return float(std::clamp<double>(x, -kFloatMax, kFloatMax)); }

// 2^f on [-1/2, 1/2], highest power first.
constexpr float kExp2[] = {0x1.5bba18p-10f, 0x1.3cea88p-7f, 0x1.c6b752p-5f,
                           0x1.ebf9bcp-3f,  0x1.62e42ap-1f, 1};

// Each exponent, from -(bits + 2) to 0, becomes 2^(bits + exponent), not yet rounded to an integer.
// Several vectors go in step, since one alone would leave the processor waiting on each operation.
template <int kCount>
TS_INLINE void scaled_exp2(Floats (&x)[kCount], int bits) {
  Floats rounded[kCount], power[kCount];
  repeat<kCount>([&](int i) { rounded[i] = x[i] + kRounder; });
  repeat<kCount>([&](int i) { x[i] = pinned(x[i] - (rounded[i] - kRounder)); });
  repeat<5>([&](int n) {
    repeat<kCount>([&](int i) { power[i] = pinned(n ? power[i] * x[i] : kExp2[0] * x[i]); });
    repeat<kCount>([&](int i) { power[i] = pinned(power[i] + kExp2[n + 1]); });
  });
  repeat<kCount>([&](int i) {
    x[i] = Floats(Words(power[i]) + ((Words(rounded[i]) + uint32_t(bits)) << 23));
  });
}

TS_INLINE Floats scaled_exp2(Floats exponent, int bits) {
  Floats x[] = {exponent};
  scaled_exp2(x, bits);
  return x[0];
}

// From scores to weights, given a row's top score and temperature. -inf gets weight 0.
struct Scale {
  float top, factor;

  Scale(float top_score, double temperature)
      : top(top_score), factor(float(kLog2E / temperature)) {}

  float exponent(float score) const { return (score - top) * factor; }

  // The exponent, as far down as weights can tell.
  TS_INLINE Floats level(Floats scores) const {
    return max((scores - top) * factor, splat(kLowestExponent));
  }

  // Calls visit(i, weights not yet rounded) for each vector of scores. It may go on to the end of
  // the block that holds the last.
  template <class Visit>
  TS_INLINE void each_weight(const float* scores, size_t count, Visit visit) const {
    constexpr int kInStep = 4;
    for (size_t first = 0; first < count; first += kInStep * kLanes) {
      Floats x[kInStep];
      repeat<kInStep>([&](int i) { x[i] = level(load(scores + first + i * kLanes)); });
      scaled_exp2(x, kWeightBits);
      repeat<kInStep>([&](int i) { visit(first + i * kLanes, x[i]); });
    }
  }

  // Only a score that has changed since the top was found can be out of range.
  static TS_INLINE Floats finished(Floats weights) {
    return round(lesser(greater(weights, Floats{}), splat(float(kTopWeight))));
  }

  TS_INLINE void weigh(const float* scores, size_t count, float* weights) const {
    each_weight(scores, count, [=](size_t i, Floats raw) { store(weights + i, finished(raw)); });
  }

  // A weight has at most 24 significant bits, so a float holds it exactly.
  TS_INLINE Floats weight(Floats scores) const {
    return finished(scaled_exp2(level(scores), kWeightBits));
  }
  Mass weight(float score) const { return Mass(int64_t(weight(splat(score))[0])); }
};

// The exact sum of floats from 0 to 2^40, each rounded to the nearest integer, ties to even. Each
// is split into two 20-bit halves for 32-bit lanes, which hold up to 1,024 values between them.
class ShortSum {
 public:
  TS_INLINE void add(Floats values) {
    const Floats high = values + kHighRounder;
    const Floats low = (values - (high - kHighRounder)) + kRounder;
    high_ = pinned(high_ + Words(high));
    low_ = pinned(low_ + Words(low));
    count_ += kLanes;
  }

  TS_INLINE Mass total() const {
    const uint32_t high = sum_of_lanes(high_) - count_ * bit_cast<uint32_t>(kHighRounder);
    const uint32_t low = sum_of_lanes(low_) - count_ * bit_cast<uint32_t>(kRounder);
    return (Mass{high} << 20) + Mass(int64_t{int32_t(low)});
  }

  static constexpr size_t kCapacity = 1024;

 private:
  static constexpr float kHighRounder = 0x1p43f;  // rounds to a multiple of 2^20
  Words high_ = {}, low_ = {};
  uint32_t count_ = 0;
};

// The exact sum of values(0), values(kLanes), ... below `count`.
template <class Values>
TS_INLINE Mass exact_sum(size_t count, Values values) {
  Mass total = 0;
  for (size_t i = 0; i < count;) {
    ShortSum sum;
    const size_t end = std::min(i + ShortSum::kCapacity, count);
    for (; i < end; i += kLanes) sum.add(values(i));
    total += sum.total();
  }
  return total;
}

// Library logarithms and powers differ between machines; these do not.
inline double portable_log2(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.75) mantissa *= 2, --exponent;
  const double z = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  TS_UNROLL
  for (int n = 21; n > 0; n -= 2) series = series * (z * z) + 1.0 / n;
  return exponent + 2 * kLog2E * z * series;
}

inline double portable_exp2(double x) {
  x = std::max(x, -1000.0);
  const double whole = std::floor(x), y = (x - whole) * kLn2;
  double series = 1;
  for (int n = 18; n > 0; --n) series = 1 + series * y / n;
  return std::ldexp(series, int(whole));
}

// The top token's surprise in bits.
inline double log2_mass(Mass mass) { return portable_log2(double(mass) / kTopWeight); }

// The least exponent that counts as this share of the top token's probability.
inline float exponent_floor(double log2_share) {
  return limit_float(log2_share + portable_log2(1 - kSlack));
}

// Integers in the order of the scores, with -0 equal to +0, and back.
inline int32_t rank_key(float score) {
  const int32_t bits = bit_cast<int32_t>(score);
  return bits < 0 ? -(bits & INT32_MAX) : bits;
}

inline float score_of(int32_t key) { return bit_cast<float>(key < 0 ? -key | INT32_MIN : key); }

inline float next_above(float score) { return score_of(rank_key(score) + 1); }

// The least finite score up to `top` that passes a test which all higher ones pass too, or else
// the next above `top`.
template <class Test>
float least_score(float top, Test passes) {
  int64_t fails = rank_key(-kInfinity), holds = int64_t{rank_key(top)} + 1;
  while (holds - fails > 1) {
    const int64_t middle = (fails + holds) >> 1;
    (passes(score_of(int32_t(middle))) ? holds : fails) = middle;
  }
  return score_of(int32_t(holds));
}

}  // namespace tokensampler::TS_ISA
