// A sample of a row, from which top-p guesses where its cut lies. Light tokens sample well, and a
// wrong guess costs only time.
#pragma once

#include "core/kernels/row.h"

namespace tokensampler::TS_ISA {

class Sample {
 public:
  // A few neighbouring scores from blocks at even steps, each time from another place in the block.
  void take(Row& row, size_t size) {
    constexpr size_t kRun = 8, kShift = 5 * kRun;
    const size_t runs = std::min(row.blocks() * kBlock, size) / kRun;
    tokens_.start(runs * kRun);
    for (size_t i = 0; i < runs; ++i, tokens_.size += kRun) {
      const float* scores = row.read((2 * i + 1) * row.blocks() / (2 * runs));
      std::copy_n(scores + i * kShift % kBlock, kRun, tokens_.scores.data() + tokens_.size);
    }
    tokens_.finish();
    tokens_.weigh(row.scale(), weights_);
    stands_for_ = double(row.blocks() * kBlock) / double(tokens_.size);
  }

  size_t size() const { return tokens_.size; }
  const float* scores() const { return tokens_.scores.data(); }
  const float* weights() const { return weights_.data(); }

  // How many tokens of the row each one of the sample stands for.
  double stands_for() const { return stands_for_; }

  // Estimates for the whole row.
  double mass_below(float score) const {
    Floats sums[2] = {};
    for (size_t i = 0; i < size(); i += 2 * kLanes) {
      repeat<2>([&](int half) {
        const size_t at = i + half * kLanes;
        sums[half] += or_zero(load(scores() + at) < score, load(weights() + at));
      });
    }
    return sum_of_lanes(sums[0] + sums[1]) * stands_for_;
  }

  double count_from(float score) const {
    Ints count = {};
    for (size_t i = 0; i < size(); i += kLanes) count -= load(scores() + i) >= score;
    return sum_of_lanes(count) * stands_for_;
  }

 private:
  List tokens_;
  Scratch<float> weights_;
  double stands_for_ = 1;
};

}  // namespace tokensampler::TS_ISA
