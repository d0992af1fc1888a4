// What an outcome holds besides the token. None of it is computed unless it is wanted.
#pragma once

#include "core/job.h"
#include "core/kernels/measures.h"
#include "core/kernels/ranks.h"

namespace tokensampler::TS_ISA {

// The survivors, before a row without a distribution is given its stand-in token.
inline void report_scores(Row& row, const Outcome& outcome, size_t number, size_t width) {
  if (outcome.kept) outcome.kept[number] = count_survivors(row);
  if (!outcome.scores) return;
  outcome.temperature[number] = row.temperature;
  float* const to = outcome.scores + number * width;
  std::fill_n(to, width, -kInfinity);
  row.read_each(-kFloatMax, [&](const float* scores, size_t count, size_t first) {
    if (!row.is_list()) return void(std::copy_n(scores, count, to + first));
    for (size_t i = 0; i < count; ++i) to[row.id(first + i)] = scores[i];
  });
}

inline void report_weights(Workspace& work, const Outcome& outcome, size_t number, size_t width,
                           int64_t token) {
  Row& row = work.row;
  Spread spread;
  if (outcome.entropy) {
    spread = spread_of(row);
    outcome.entropy[number] = spread.entropy();
  } else if (outcome.mass || outcome.surprise) {
    spread.mass = total_mass(row);
  }
  if (outcome.surprise) {
    outcome.surprise[number] = log2_mass(spread.mass) - row.scale().exponent(row.score_of(token));
  }
  if (outcome.mass) {
    outcome.mass[number] = spread.mass;
    outcome.weight[number] = row.scale().weight(row.score_of(token));
    outcome.cut[number] = last_survivor(row).id;
  }
  if (outcome.top) {
    const std::vector<Cut>& ranked = rank_best(work, outcome.top);
    const Scale scale = row.scale();
    for (size_t i = 0, place = number * outcome.top; i < outcome.top; ++i, ++place) {
      outcome.top_ids[place] = i < ranked.size() ? ranked[i].id : -1;
      outcome.top_weights[place] = i < ranked.size() ? scale.weight(ranked[i].score) : 0;
    }
  }
  if (outcome.weights) {
    const Scale scale = row.scale();
    uint64_t* const to = outcome.weights + number * width;
    std::fill_n(to, width, 0);
    row.read_each(-kFloatMax, [&](const float* scores, size_t count, size_t first) {
      float weights[kBlock];
      scale.weigh(scores, count, weights);
      for (size_t i = 0; i < count; ++i) to[row.id(first + i)] = int64_t(weights[i]);
    });
  }
}

}  // namespace tokensampler::TS_ISA
