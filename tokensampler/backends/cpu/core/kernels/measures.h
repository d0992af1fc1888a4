// Exact statistics of a row's survivors, as reference/row.py defines them.
#pragma once

#include "core/kernels/estimate.h"
#include "core/kernels/row.h"

namespace tokensampler::TS_ISA {

// The least score whose exponent reaches the floor; above the top score if none does.
inline float score_floor(Scale scale, float floor) {
  return least_score(scale.top, [=](float score) { return scale.exponent(score) >= floor; });
}

// Scores below this have no weight.
inline float weight_floor(Scale scale) { return score_floor(scale, kLowestExponent); }

inline Mass total_mass(Row& row) {
  const Scale scale = row.scale();
  Mass total = 0;
  row.read_each(weight_floor(scale), [&](const float* scores, size_t count, size_t) {
    total += exact_mass(scores, count, scale);
  });
  expect(total > 0);
  return total;
}

// Weight times depth below the top token, before its rounding to an integer.
TS_INLINE Floats moment(Floats scores, Floats weights, Scale scale) {
  return weights * -scale.level(scores);
}

struct Spread {
  Mass mass = 0, moments = 0;

  double mean_depth() const { return double(moments) / double(mass); }
  double entropy() const { return log2_mass(mass) + mean_depth(); }
};

inline Spread spread_of(Row& row) {
  const Scale scale = row.scale();
  Spread spread;
  row.read_each(weight_floor(scale), [&](const float* scores, size_t count, size_t) {
    ShortSum mass, moments;
    scale.each_weight(scores, count, [&](size_t i, Floats weights) {
      mass.add(weights);
      moments.add(moment(load(scores + i), round(weights), scale));
    });
    spread.mass += mass.total(), spread.moments += moments.total();
  });
  expect(spread.mass > 0);
  return spread;
}

inline size_t count_survivors(Row& row) {
  Ints total = {};
  row.read_each(-kFloatMax, [&](const float* scores, size_t count, size_t) {
    for (size_t i = 0; i < count; i += kLanes) total -= load(scores + i) > -kInfinity;
  });
  return sum_of_lanes(total);
}

inline Cut last_survivor(Row& row) {
  float least = kInfinity;
  size_t block = 0;
  row.read_each(-kFloatMax, [&](const float* scores, size_t count, size_t first) {
    Floats lanes = splat(kInfinity);
    for (size_t i = 0; i < count; i += kLanes) {
      const Floats x = load(scores + i);
      lanes = min(lanes, x > -kInfinity ? x : splat(kInfinity));
    }
    const float own = -max_of_lanes(-lanes);
    if (own <= least) least = own, block = first / kBlock;
  });
  const float* scores = row.read(block);
  size_t i = kBlock - 1;
  while (scores[i] != least) expect(i-- > 0);
  expect(i < row.length(block));
  return {least, row.id(block * kBlock + i)};
}

}  // namespace tokensampler::TS_ISA
