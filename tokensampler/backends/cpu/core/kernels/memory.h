// The steps of reference/memory.py. Each shapes the row, draws, and moves its state.
#pragma once

#include "core/kernels/cuts.h"
#include "core/kernels/draw.h"

namespace tokensampler::TS_ISA {

// Each learns from `given`, or from its own draw if that is negative.
inline int32_t mirostat(Workspace& work, double tau, double eta, Key key, int64_t given,
                        double& mu) {
  Row& row = work.row;
  const float floor = probability_floor(row, total_mass(row), -mu);
  floor > row.top() ? keep_best(work, 1) : row.keep({floor});
  const int32_t token = draw(work, key);
  const Mass weight = row.scale().weight(row.score_of(given < 0 ? token : given));
  if (weight == 0) return token;
  const double surprise = -portable_log2(double(weight) / double(total_mass(row)));
  mu -= eta * (surprise - tau);
  return token;
}

inline int32_t adaptive_p(Workspace& work, double target, double decay, Key key, int64_t given,
                          double& average) {
  constexpr float kWidth = 0.3f, kPeak = 5, kSharpness = 10;
  Row& row = work.row;
  List& list = *row.gather(Cut{});
  const float* weights = list.weigh(row.scale(), work.weights);
  const double mass = double(total_of(weights, list.size));
  expect(mass > 0);
  const float aim = float(std::clamp(2 * target - average, 0.0, 1.0)), unit = float(1 / mass);
  for (size_t i = 0; i < list.size; i += kLanes) {
    const Floats d = abs(load(weights + i) * unit - aim) / kWidth;
    store(list.scores.data() + i, kPeak - kSharpness * d * d / (1.0f + d));
  }
  list.finish();
  row.adopt_list();
  row.temperature = 1;
  const int32_t token = draw(work, key);
  if (const std::optional<size_t> index = row.find(given < 0 ? token : given)) {
    average = decay * average + (1 - decay) * (weights[*index] / mass);
  }
  return token;
}

}  // namespace tokensampler::TS_ISA
