// What an outcome holds besides the token. None of it is computed unless it is wanted.
#pragma once

#include "core/job.h"
#include "core/kernels/measures.h"
#include "core/kernels/ranks.h"

namespace tokensampler::TS_ISA {

inline void report_scores(Row& row, const Outcome& outcome, size_t number, size_t width) {
  if (!outcome.scores) return;
  outcome.temperature[number] = row.temperature;
  float* const to = outcome.scores + number * width;
  row.read_each(-kFloatMax, [&](const float* scores, size_t count, size_t first) {
    if (!row.is_list()) return void(std::copy_n(scores, count, to + first));
    for (size_t i = 0; i < count; ++i) to[row.id(first + i)] = scores[i];
  });
}

inline void report_weights(Workspace& work, const Outcome& outcome, size_t number, size_t width) {
  Row& row = work.row;
  if (outcome.mass) {
    outcome.mass[number] = total_mass(row);
    outcome.weight[number] = row.scale().weight(row.at(*row.find(outcome.token[number])));
    outcome.cut[number] = last_survivor(row).id;
  }
  if (outcome.top) {
    size_t place = number * outcome.top;
    for (const Cut token : rank_best(work, outcome.top)) {
      outcome.top_ids[place] = token.id;
      outcome.top_weights[place++] = row.scale().weight(token.score);
    }
  }
  if (outcome.weights) {
    const Scale scale = row.scale();
    uint64_t* const to = outcome.weights + number * width;
    row.read_each(-kFloatMax, [&](const float* scores, size_t count, size_t first) {
      float weights[kBlock];
      scale.weigh(scores, count, weights);
      for (size_t i = 0; i < count; ++i) to[row.id(first + i)] = int64_t(weights[i]);
    });
  }
}

}  // namespace tokensampler::TS_ISA
