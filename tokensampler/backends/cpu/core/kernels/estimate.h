// A block's mass in three qualities: roughly, closely and exactly, at about 1 : 2 : 5 in cost.
#pragma once

#include <type_traits>

#include "core/kernels/arithmetic.h"
#include "core/kernels/source.h"

namespace tokensampler::TS_ISA {

enum class Quality { kRough, kClose };

// How far a block's mass can be from its estimate. The straight line is off by 2.99% at most, and
// the cubic by 7.5e-5; the rounded exponent adds 1.3e-5 and the sums 3e-6. Each weight is off by up
// to a half from its own rounding.
template <Quality kQuality>
TS_INLINE double estimate_error(double estimate, size_t blocks = 1) {
  return estimate * (kQuality == Quality::kRough ? 0.031 : 1e-4) + double(blocks * kBlock / 2);
}

// A difference of two sums of estimates is as good as the estimate of the tokens that are in only
// one of them, but for the rounding of both sums, which is less than this share of the greater.
constexpr double kSumsRounding = 1e-5;

// Scaled by 2^23 and biased, an exponent n + f reads as the float 2^n * (1 + f), which is a little
// over 2^(n + f). A rough estimate only scales that by kLineCentre, and a close one mends it with a
// cubic.
constexpr float kLineCentre = 0.971f;

TS_INLINE Floats weights_on_a_line(Floats scores, Scale scale) {
  constexpr float kUnit = 0x1p23f, kBias = (127 + kWeightBits) * kUnit;
  const Floats biased =
      multiply_add(scale.top - scores, splat(-scale.factor * kUnit), splat(kBias));
  return Floats(__builtin_convertvector(max(biased, splat(kBias + kLowestExponent * kUnit)), Ints));
}

struct EveryScore {
  TS_INLINE Ints operator()(Floats) const { return ~Ints{}; }
};

// The mass of those of a block's scores for which `counts` sets the lane.
template <Quality kQuality, class Counts = EveryScore>
TS_INLINE float estimate_mass(const float* scores, Scale scale, Counts counts = {}) {
  const auto add = [&](Floats sum, const float* from) {
    const Floats x = std::is_same_v<Counts, EveryScore> ? load(from) : pinned(load(from));
    const Ints bits = counts(x) & Ints(weights_on_a_line(x, scale));
    if (kQuality == Quality::kRough) return sum + Floats(bits);
    const Floats m = Floats((bits & 0x007FFFFF) | 0x3F800000);  // 1 + f
    Floats power = multiply_add(m, splat(0x1.3f96a6p-4f), splat(-0x1.065ad4p-7f));
    power = multiply_add(power, m, splat(0x1.e93d48p-2f));
    power = multiply_add(power, m, splat(0x1.cefc4cp-2f));
    return multiply_add(power, Floats(bits & 0x7F800000), sum);
  };
  Floats even = {}, odd = {};
  TS_UNROLL
  for (size_t i = 0; i < kBlock; i += 2 * kLanes) {
    even = add(even, scores + i), odd = add(odd, scores + i + kLanes);
  }
  return sum_of_lanes(even + odd) * (kQuality == Quality::kRough ? kLineCentre : 1);
}

TS_INLINE Mass exact_mass(const float* scores, size_t count, Scale scale) {
  ShortSum sum;
  scale.each_weight(scores, count, [&](size_t, Floats weights) { sum.add(weights); });
  return sum.total();
}

}  // namespace tokensampler::TS_ISA
