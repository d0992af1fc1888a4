// Bounds on each block's mass, tightened only as far as a decision needs.
//
// A block is first bounded by its maximum alone, then by estimates, and last summed exactly.
// Whatever the bounds decide is what exact sums would have decided.
#pragma once

#include "core/kernels/estimate.h"
#include "core/kernels/row.h"

namespace tokensampler::TS_ISA {

struct Bounds {
  double lower, gap;
  double upper() const { return lower + gap; }
};

// The scores below an edge, or else those from it up.
struct Side {
  float edge = kInfinity;
  bool is_above = false;

  TS_INLINE Ints operator()(Floats scores) const { return (scores < edge) ^ -int32_t{is_above}; }
};

class Ledger {
 public:
  // Adding up to 2^17 doubles is off by less than this share.
  static constexpr double kSumError = 0x1p-32;
  static constexpr double kSafe = 1 + 4 * kSumError;  // covers a comparison of two such sums
  // Bounds so close, as a share, could go on failing to decide, so exact sums take over.
  static constexpr double kTooClose = 64 * kSumError;

  // A block weighs at least its known score, and at most 128 times its maximum. The polynomial is
  // not monotone in its last bit, so the upper bound allows that bit for each weight. Only the
  // scores on the given side count.
  void open(Row& row, Scale scale, Side side = {}) {
    constexpr float kSettledBits = 8;  // blocks so near the top hold most of the mass
    row_ = &row, scale_ = scale, side_ = side;
    const float* const known = row.known_maxima(scale.top - kSettledBits / scale.factor);
    double *const lower = lower_.reserve(row.blocks()), *const gap = gap_.reserve(row.blocks());
    std::fill_n(gap + row.blocks(), kLanes, 0.0);  // `refine` reads whole vectors from any block
    // The most that a score which counts can weigh, in a block whose maximum does not count.
    const Floats heaviest =
        side.is_above ? Floats{} : scale.weight(splat(std::min(side.edge, scale.top)));
    scale.each_weight(row.maxima(), row.blocks(), [&](size_t block, Floats weights) {
      const Floats score = load(known + block);
      const Ints counts = side(load(row.maxima() + block));
      const Floats top = counts ? round(weights) : heaviest;
      float both[2 * kLanes];
      store(both, or_zero(counts & (score > -kInfinity), top));
      store(both + kLanes, (top + min(top, splat(1))) * (kBlock + kLastBits));
      for (int i = 0; i < kLanes; i += kHalf) {
        store(lower + block + i, read_doubles(both + i));
        store(gap + block + i, read_doubles(both + kLanes + i));
      }
    });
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
  static constexpr float kLastBits = 0x1p-6f;  // in weights: far more than 128 last bits
  static constexpr double kHeaviestBlock = 0x1p48;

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

  bool counts_whole(size_t block) const {
    return !side_.is_above && row_->maxima()[block] < side_.edge;
  }

  Mass exact_mass_of(size_t block) {
    const float* const scores = row_->read(block);
    if (counts_whole(block)) return exact_mass(scores, kBlock, scale_);
    ShortSum sum;
    scale_.each_weight(scores, kBlock, [&, side = side_](size_t i, Floats weights) {
      sum.add(or_zero(side(load(scores + i)), weights));
    });
    return sum.total();
  }

  // Brings the gap of each block within the bar, by the cheapest means that can.
  void refine(size_t begin, size_t end, double bar) {
    const double* const gap = gap_.data();
    int32_t* const loose = loose_.reserve(end - begin);
    size_t count = 0;
    for (size_t first = begin; first < end; first += kLanes) {
      const unsigned bits = double_bits(load<Doubles>(gap + first) > bar) |
                            double_bits(load<Doubles>(gap + first + kHalf) > bar) << kHalf;
      store(loose + count, pack(lane_numbers() + int32_t(first), bits));
      count += lane_count(bits);
    }
    while (count > 0 && size_t(loose[count - 1]) >= end) --count;

    count = estimate<Quality::kClose>(estimate<Quality::kRough>(count, bar), bar);
    for (size_t i = 0; i < count; ++i) {
      const Mass mass = exact_mass_of(loose[i]);
      expect(mass < Mass(kHeaviestBlock));
      lower_[loose[i]] = double(int64_t(mass)), gap_[loose[i]] = 0;
    }
  }

  // Estimates those of the loose blocks for which that may do, and returns how many stay loose.
  // The middle loop branches on no result, so the processor can overlap its blocks.
  template <Quality kQuality>
  size_t estimate(size_t count, double bar) {
    double *const lower = lower_.data(), *const gap = gap_.data();
    int32_t *const loose = loose_.data(), *const chosen = chosen_.reserve(count);
    float* const estimates = estimates_.reserve(count);
    size_t left = 0, tried = 0;
    for (size_t i = 0; i < count; ++i) {
      // The block is written to both lists and counted in one, which takes no branch.
      const int32_t block = loose[i];
      chosen[tried] = block, loose[left] = block;
      const double likely_mass = std::max(lower[block], gap[block] / kBlock);
      const bool may_do = 2 * estimate_error<kQuality>(likely_mass) <= bar;
      tried += may_do, left += !may_do;
    }
    const Scale scale = scale_;
    const Side side = side_;
    for (size_t i = 0; i < tried; ++i) {
      const float* const scores = row_->read(chosen[i]);
      estimates[i] = counts_whole(chosen[i]) ? estimate_mass<kQuality>(scores, scale)
                                             : estimate_mass<kQuality>(scores, scale, side);
    }
    for (size_t i = 0; i < tried; ++i) {
      const int32_t block = chosen[i];
      loose[left] = block;
      expect(estimates[i] >= 0 && estimates[i] < kHeaviestBlock);
      const double error = estimate_error<kQuality>(estimates[i]);
      lower[block] = std::max(estimates[i] - error, 0.0), gap[block] = 2 * error;
      left += 2 * error > bar;
    }
    return left;
  }

  Row* row_ = nullptr;
  Scale scale_ = {0, 1};
  Side side_;
  Scratch<int32_t> loose_, chosen_;
  Scratch<float> estimates_;
  Scratch<double> lower_, gap_;  // a block's mass is below 2^48, so a double holds it exactly
};

}  // namespace tokensampler::TS_ISA
