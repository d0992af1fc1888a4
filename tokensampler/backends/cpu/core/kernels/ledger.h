// Bounds on each block's mass, tightened only as far as a decision needs.
//
// A block is first bounded by its maximum alone, then by a cheap estimate, and last summed exactly.
// Whatever the bounds decide is what exact sums would have decided.
#pragma once

#include "core/kernels/row.h"

namespace tokensampler::TS_ISA {

struct Bounds {
  double lower, gap;
  double upper() const { return lower + gap; }
};

// How far a block's mass can be from its estimate. The cubic is off by 7.5e-5 at most, the rounded
// exponent by 1.3e-5 and the sums by 3e-6, and each weight by a half from its own rounding.
inline double estimate_error(double estimate) { return estimate * 1e-4 + kBlock / 2; }

inline double estimate_mass(const float* scores, Scale scale) {
  // Scaled by 2^23 and biased, an exponent reads as a float with the right power of two.
  constexpr float kUnit = 0x1p23f, kBias = (127 + kWeightBits) * kUnit;
  const Floats factor = splat(scale.factor * kUnit),
               lowest = splat(kBias + kLowestExponent * kUnit);
  Floats sums[2] = {};
  TS_UNROLL
  for (size_t i = 0; i < kBlock; i += kLanes) {
    const Floats biased = multiply_add(load(scores + i) - scale.top, factor, splat(kBias));
    const Ints bits = __builtin_convertvector(max(biased, lowest), Ints);
    const Floats m = Floats((bits & 0x007FFFFF) | 0x3F800000);  // 1 + the exponent's fraction
    Floats power = multiply_add(m, splat(0x1.3f96a6p-4f), splat(-0x1.065ad4p-7f));
    power = multiply_add(power, m, splat(0x1.e93d48p-2f));
    power = multiply_add(power, m, splat(0x1.cefc4cp-2f));
    Floats& sum = sums[i / kLanes % 2];
    sum = multiply_add(power, Floats(bits & 0x7F800000), sum);
  }
  return sum_of_lanes(sums[0] + sums[1]);
}

inline Mass exact_mass(const float* scores, size_t count, Scale scale) {
  return exact_sum(count, [=](size_t i) { return scale.unrounded(load(scores + i)); });
}

class Ledger {
 public:
  // Adding up to 2^17 doubles is off by less than this share.
  static constexpr double kSumError = 0x1p-32;

  // A block holds its maximum, and up to 127 more weights that exceed it by a last bit at most.
  void open(Row& row) {
    row_ = &row;
    double *const lower = lower_.reserve(row.blocks()), *const gap = gap_.reserve(row.blocks());
    const Scale scale = row.scale();
    for (size_t block = 0, end = row.blocks(); block < end; block += kLanes) {
      const Floats top = scale.weight(load(row.maxima() + block));
      float both[2 * kLanes];
      store(both, top);
      store(both + kLanes, (top + min(top, splat(1))) * float(kBlock));
      for (int i = 0; i < kLanes; i += kHalf) {
        store(lower + block + i, read_doubles(both + i));
        store(gap + block + i, read_doubles(both + kLanes + i));
      }
    }
  }

  Bounds bounds(size_t begin, size_t end) const {
    const auto itself = [](auto x) { return x; };
    return {sum(lower_.data(), begin, end, itself), sum(gap_.data(), begin, end, itself)};
  }

  // Refines the loosest blocks of a range, whose gap is above `target`, until the rest is within
  // it.
  void tighten(size_t begin, size_t end, double target) {
    double bar = target;
    for (;;) {
      const double rest = sum(gap_.data(), begin, end, [=](auto x) { return x <= bar ? x : 0; });
      if (rest <= target) break;
      bar *= std::min(target / rest, 0.5);
    }
    refine(begin, end, bar);
  }

  Mass exact(size_t begin, size_t end) {
    refine(begin, end, 0);
    Mass total = 0;
    for (size_t block = begin; block < end; ++block) total += Mass(int64_t(lower_[block]));
    return total;
  }

 private:
  static constexpr int kHalf = kLanes / 2;

  template <class Term>
  static TS_INLINE double sum(const double* values, size_t begin, size_t end, Term term) {
    Doubles sums[4] = {};
    for (; begin + 4 * kHalf <= end; begin += 4 * kHalf) {
      TS_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += term(load<Doubles>(values + begin + i * kHalf));
    }
    double total = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; begin < end; ++begin) total += term(values[begin]);
    return total;
  }

  // Takes each block whose gap is above the bar to an estimate, or if that cannot do, to its mass.
  void refine(size_t begin, size_t end, double bar) {
    const Scale scale = row_->scale();
    for (size_t first = begin; first < end; first += kHalf) {
      // Both halves of a double's mask are alike, so take every other bit.
      unsigned bits = lane_bits(Ints(load<Doubles>(gap_.data() + first) > bar)) & 0x55;
      for (; bits; bits &= bits - 1) {
        const size_t block = first + __builtin_ctz(bits) / 2;
        if (block < end) refine_block(block, bar, scale);
      }
    }
  }

  TS_INLINE void refine_block(size_t block, double bar, Scale scale) {
    const float* scores = row_->read(block);
    if (2 * estimate_error(lower_[block]) <= bar) {
      const double estimate = estimate_mass(scores, scale), error = estimate_error(estimate);
      lower_[block] = std::max(estimate - error, 0.0), gap_[block] = 2 * error;
      if (2 * error <= bar) return;
    }
    lower_[block] = double(int64_t(exact_mass(scores, kBlock, scale))), gap_[block] = 0;
  }

  Row* row_ = nullptr;
  Scratch<double> lower_, gap_;  // a block's mass is below 2^48, so a double holds it exactly
};

}  // namespace tokensampler::TS_ISA
