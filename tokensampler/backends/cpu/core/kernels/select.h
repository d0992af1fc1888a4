// Where a running total over the ranking passes a bar, found without sorting.
#pragma once

#include "core/kernels/list.h"

namespace tokensampler::TS_ISA {

struct Edge {
  float value;   // the token that takes the total past the bar
  size_t index;  // its place in the input
  Mass through;  // the total up to and including it
};

// Quickselect, a vector at a time. Inputs are padded to whole vectors with value -inf.
class Selector {
 public:
  // The (bar + 1)th greatest value, of which there must be so many. Ties go by index.
  Edge by_count(const float* values, size_t size, Mass bar) {
    return select<false>(values, nullptr, size, bar);
  }

  // The first value, from the greatest down, at which the weights add up to more than `bar`, which
  // must be less than their total.
  Edge by_mass(const float* values, const float* weights, size_t size, Mass bar) {
    return select<true>(values, weights, size, bar);
  }

 private:
  template <bool kWeighted, class Test>
  static TS_INLINE Mass amount(const float* values, const float* weights, size_t size, Test test) {
    if (kWeighted) {
      return exact_sum(
          size, [=](size_t i) { return or_zero(test(load(values + i)), load(weights + i)); });
    }
    Ints count = {};
    for (size_t i = 0; i < size; i += kLanes) count -= test(load(values + i));
    return sum_of_lanes(count);
  }

  // Moves what passes the test to our own arrays, which may be the inputs, and counts it.
  template <bool kWeighted, class Test>
  TS_INLINE size_t retain(const float* values, const float* weights, size_t size, Test test) {
    float *const to_values = values_.data(), *const to_weights = weights_.data();
    size_t end = 0;
    for (size_t i = 0; i < size; i += kLanes) {
      const Floats x = load(values + i);
      const unsigned bits = lane_bits(test(x));
      if (kWeighted) store(to_weights + end, pack(load(weights + i), bits));
      store(to_values + end, pack(x, bits));
      end += lane_count(bits);
    }
    store(to_values + end, splat(-kInfinity));
    if (kWeighted) store(to_weights + end, Floats{});
    return end;
  }

  // The pivots decide only the time taken. They are random so that no order of scores is slow.
  float median_of_three(const float* values, size_t size) {
    random_ = random_ * 6364136223846793005u + 1442695040888963407u;
    const auto pick = [&](int shift) { return values[(random_ >> shift & 0xFFFFFF) * size >> 24]; };
    const float a = pick(40), b = pick(28), c = pick(16);
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  }

  template <bool kWeighted>
  Edge select(const float* all_values, const float* all_weights, size_t size, Mass bar) {
    const size_t all_size = size;
    values_.reserve(size);
    if (kWeighted) weights_.reserve(size);
    const float *values = all_values, *weights = all_weights;
    Mass before = 0;  // the total above what is left
    for (;; values = values_.data(), weights = weights_.data()) {
      expect(size > 0);
      const float pivot = std::max(median_of_three(values, size), -kFloatMax);
      const auto higher = [=](Floats x) { return x > pivot; };
      const Mass above = before + amount<kWeighted>(values, weights, size, higher);
      if (above > bar) {
        size = retain<kWeighted>(values, weights, size, higher);
        continue;
      }
      before =
          above + amount<kWeighted>(values, weights, size, [=](Floats x) { return x == pivot; });
      if (before > bar) {
        return among_ties<kWeighted>(all_values, all_weights, all_size, pivot, above, bar);
      }
      size = retain<kWeighted>(values, weights, size,
                               [=](Floats x) { return (x < pivot) & (x > -kInfinity); });
    }
  }

  template <bool kWeighted>
  static Edge among_ties(const float* values, const float* weights, size_t size, float value,
                         Mass total, Mass bar) {
    for (size_t first = 0;; first += kLanes) {
      expect(first < size);
      for (unsigned bits = lane_bits(load(values + first) == value); bits; bits &= bits - 1) {
        const size_t index = first + __builtin_ctz(bits);
        total += kWeighted ? Mass(int64_t(weights[index])) : 1;
        if (total > bar) return {value, index, total};
      }
    }
  }

  Scratch<float> values_, weights_;
  uint64_t random_ = 0;
};

}  // namespace tokensampler::TS_ISA
