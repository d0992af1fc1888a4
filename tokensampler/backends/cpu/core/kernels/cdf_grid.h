// A row's weights, on the finest grid on which their total fits 64 bits.
#pragma once

#include <cmath>

#include "core/kernels/arithmetic.h"
#include "core/kernels/source.h"

namespace tokensampler::TS_ISA {

constexpr int kFinestBits = 63;
constexpr int kCoarsestBits = 32;  // any row fits on this grid

// The greatest score that is not NaN, or -inf.
inline float top_score(const Source& source) {
  constexpr int kChains = 4;  // of comparisons that do not wait for each other
  alignas(64) float buffer[kBlock], tops[kChains * kLanes];
  std::fill_n(tops, kChains * kLanes, -kInfinity);
  for (size_t block = 0; block < source.blocks(); ++block) {
    const float* scores = source.read(block, buffer);
    TS_UNROLL
    for (size_t i = 0; i < kBlock; i += kLanes) {
      float* top = tops + i % (kChains * kLanes);
      store(top, greater(pinned(load(scores + i)), load(top)));
    }
  }
  return max_of(tops, kChains * kLanes);
}

// The index of the first +inf, in a row that has one.
inline size_t first_infinite(const Source& source) {
  size_t first = 0;
  while (first + 1 < source.size() && source.at(first) != kInfinity) ++first;
  return first;
}

// Weights on a grid, not yet rounded. NaN fails the comparison, and so gets weight 0. A score
// that has been raised since the top was found weighs as much as the top.
TS_INLINE Floats unrounded(Floats scores, Scale scale, int bits) {
  const Floats exponents = greater((scores - scale.top) * scale.factor, splat(float(-bits - 2)));
  return scaled_exp2(min(exponents, Floats{}), bits);
}

// The finest grid that fits is one of these two, which seldom differ.
struct GridBounds {
  int coarse, fine;
};

inline GridBounds grid_bounds(const Source& source, Scale scale) {
  constexpr double kAnyRounding = 0x1p-12;  // a float sum has at most 32 terms here
  alignas(64) float buffer[kBlock];
  double total = 0;
  for (size_t block = 0; block < source.blocks(); ++block) {
    const float* scores = source.read(block, buffer);
    Floats sum = {};
    for (size_t i = 0; i < kBlock; i += kLanes) {
      sum += unrounded(load(scores + i), scale, kFinestBits);
    }
    total += sum_of_lanes(sum);
  }
  const auto fitting = [](double mass) {
    const int excess = std::ilogb(std::max(mass, 0x1p63)) - 63;
    return kFinestBits - excess;
  };
  return {fitting(total * (1 + kAnyRounding)), fitting(total * (1 - kAnyRounding))};
}

// Calls visit(mass) with each running sum of the weights. False if the total does not fit.
template <class Visit>
bool each_mass(const Source& source, Scale scale, int bits, Visit visit) {
  alignas(64) float buffer[kBlock], weights[kBlock];
  Mass mass = 0;
  for (size_t block = 0; block < source.blocks(); ++block) {
    const float* scores = source.read(block, buffer);
    for (size_t i = 0; i < kBlock; i += kLanes) {
      store(weights + i, round(unrounded(load(scores + i), scale, bits)));
    }
    const size_t count = std::min(kBlock, source.size() - block * kBlock);
    TS_UNROLL
    for (size_t i = 0; i < count; ++i) {
      if (__builtin_add_overflow(mass, Mass(weights[i]), &mass)) return false;
      visit(mass);
    }
  }
  return true;
}

inline int finest_bits(const Source& source, Scale scale) {
  const auto [coarse, fine] = grid_bounds(source, scale);
  return coarse == fine || each_mass(source, scale, fine, [](Mass) {}) ? fine : coarse;
}

}  // namespace tokensampler::TS_ISA
