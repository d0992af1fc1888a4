// The cuts and temperatures of reference/cuts.py and reference/temperature.py.
#pragma once

#include <stdexcept>

#include "core/job.h"
#include "core/kernels/nucleus.h"
#include "core/kernels/philox.h"
#include "core/kernels/ranks.h"

namespace tokensampler::TS_ISA {

inline void keep_at_least(Workspace& work, Cut cut, double fewest, bool keep_ties) {
  cut = cut.with_ties(keep_ties);
  work.row.keep(fewest > 1 ? wider(cut, best_cut(work, fewest, keep_ties)) : cut);
}

// The least score that has this probability; above the top score if none has.
inline float probability_floor(Row& row, Mass mass, double log2_probability) {
  return score_floor(row.scale(), exponent_floor(log2_probability + log2_mass(mass)));
}

inline void temperature(Workspace& work, double value) {
  if (value == 0) return keep_best(work, 1);
  work.row.temperature = limit_factor(work.row.temperature * value);
}

inline void dynamic_temperature(Workspace& work, double low, double high, double exponent) {
  const size_t count = count_survivors(work.row);
  if (count < 2) return;
  const double share = std::min(spread_of(work.row).entropy() / portable_log2(double(count)), 1.0);
  const double power = share > 0 ? portable_exp2(exponent * portable_log2(share)) : exponent == 0;
  temperature(work, low + (high - low) * power);
}

inline void top_p(Workspace& work, double p, double fewest, bool keep_ties,
                  const ComingDraw* draw) {
  if (p >= 1) return;
  const std::optional<Cut> cut = nucleus(work, share_word(p), fewest > 1 ? nullptr : draw);
  if (cut) keep_at_least(work, *cut, fewest, keep_ties);
}

inline void min_p(Workspace& work, double p, double fewest) {
  if (p == 0) return;
  const float floor = score_floor(work.row.scale(), exponent_floor(portable_log2(p)));
  keep_at_least(work, {floor}, fewest, false);
}

inline void keep_probable(Workspace& work, Mass mass, double log2_probability, double fewest) {
  const float floor = probability_floor(work.row, mass, log2_probability);
  keep_at_least(work, {std::min(floor, work.row.top())}, fewest, true);
}

inline void epsilon(Workspace& work, double e, double fewest) {
  if (e > 0) keep_probable(work, total_mass(work.row), portable_log2(e), fewest);
}

inline void eta(Workspace& work, double e, double fewest) {
  if (e == 0) return;
  const Spread spread = spread_of(work.row);
  const double log2_e = portable_log2(e);
  keep_probable(work, spread.mass, std::min(log2_e, 0.5 * log2_e - spread.entropy()), fewest);
}

// Top-p, ranking by nearness to the mean depth. The kept tokens are no prefix, so they form a list.
inline void typical(Workspace& work, double p, double fewest, bool keep_ties) {
  if (p >= 1) return;
  Row& row = work.row;
  const Scale scale = row.scale();
  const Spread spread = spread_of(row);
  const float mean = float(spread.mean_depth());
  const Mass bar = mulhi(share_word(p), spread.mass);

  // Tokens deeper than mean + reach are farther than `reach`. If those nearer hold enough mass, and
  // are enough in number, the deep ones need not be gathered.
  for (float reach = 4;; reach *= 2) {
    const bool all = -(mean + reach + 1) <= kLowestExponent;
    List& list = *row.gather(all ? Cut{} : Cut{score_floor(scale, -(mean + reach + 1))});
    const float* weights = list.weigh(scale, work.weights);
    float* nearness = work.values.reserve(list.size);
    for (size_t i = 0; i < list.size; i += kLanes) {
      const Floats x = load(list.scores.data() + i);
      const Floats depth = min((scale.top - x) * scale.factor, splat(kFloatMax));
      store(nearness + i, x > -kInfinity ? -abs(depth - mean) : x);
    }
    if (!all && (double(list.size) <= fewest || total_of(weights, list.size) <= bar)) continue;
    const auto cut_at = [&](Edge edge) { return Cut{edge.value, list.ids[edge.index]}; };
    Cut cut = cut_at(work.selector.by_mass(nearness, weights, list.size, bar));
    if (fewest > 1) {
      const size_t count = size_t(std::min(fewest, double(list.size)));
      cut = wider(cut, cut_at(work.selector.by_count(nearness, list.size, count - 1)));
    }
    if (!all && cut.score < -reach) continue;
    list.keep(nearness, cut.with_ties(keep_ties));
    return row.adopt_list(), expect(std::isfinite(row.top()));
  }
}

inline void top_h(Workspace& work, double h) {
  constexpr size_t kCandidates = 100;
  if (h == 0) return;
  const std::vector<Cut>& ranked = rank_best(work, kCandidates);
  const Scale scale = work.row.scale();
  Spread through[kCandidates], sums;
  for (size_t i = 0; i < ranked.size(); ++i) {
    const Floats x = splat(ranked[i].score), weight = scale.weight(x);
    sums.mass += int64_t(weight[0]);
    expect(ranked[i].score <= scale.top);
    sums.moments += int64_t(round(moment(x, weight, scale))[0]);
    through[i] = sums;
  }
  const double surprise = log2_mass(sums.mass);
  const auto entropy = [&](Spread part) {
    return surprise * double(part.mass) + double(part.moments);
  };
  const double bar = h * (1 + kSlack) * entropy(sums);
  size_t count = 1;
  while (count < ranked.size() && entropy(through[count]) <= bar) ++count;
  work.row.keep(ranked[count - 1]);
}

inline void top_n_sigma(Workspace& work, double n) {
  constexpr int kGridBits = 20;
  if (n == 0) return;
  Row& row = work.row;
  const float half_top = row.top() * 0.5f, widest = half_top - last_survivor(row).score * 0.5f;
  expect(std::isfinite(widest));
  int magnitude;
  std::frexp(std::max(double(widest), 0x1p-64), &magnitude);
  const float unit = std::ldexp(1.0f, kGridBits - magnitude);
  const auto on_grid = [=](Floats x) { return round((half_top - x * 0.5f) * unit); };

  uint64_t size = 0, first = 0, second = 0;
  row.read_each(-kFloatMax, [&](const float* scores, size_t count, size_t) {
    float grid[kBlock];
    Ints survivors = {};
    for (size_t i = 0; i < count; i += kLanes) {
      const Floats x = load(scores + i);
      survivors -= x > -kInfinity;
      store(grid + i, or_zero(x > -kInfinity, on_grid(x)));
    }
    Doubles sums = {}, squares = {};  // a block's sums are below 2^48, so they are exact
    for (size_t i = 0; i < count; i += kLanes) {
      const Doubles a = read_doubles(grid + i), b = read_doubles(grid + i + kLanes / 2);
      sums += a + b, squares += a * a + b * b;
    }
    expect(sum_of_lanes(squares) < 0x1p48);
    size += sum_of_lanes(survivors);
    first += int64_t(sum_of_lanes(sums)), second += int64_t(sum_of_lanes(squares));
  });
  const __uint128_t variance = __uint128_t{size} * second - __uint128_t{first} * first;
  const double bar = n * (1 + kSlack) * (std::sqrt(double(variance)) / double(size));
  expect(bar >= 0);
  row.keep({least_score(row.top(), [&](float x) { return on_grid(splat(x))[0] <= bar; })});
}

inline void p_less(Workspace& work) {
  const Scale scale = work.row.scale();
  Mass mass = 0, squares = 0;
  work.row.read_each(weight_floor(scale), [&](const float* scores, size_t count, size_t) {
    ShortSum own_mass, own_squares;
    scale.each_weight(scores, count, [&](size_t, Floats unrounded) {
      const Floats weights = round(unrounded);
      own_mass.add(weights), own_squares.add(weights * (weights / float(kTopWeight)));
    });
    mass += own_mass.total(), squares += own_squares.total();
  });
  expect(0 < squares && squares <= mass);
  min_p(work, double(squares) / double(mass), 1);
}

inline void xtc(Workspace& work, const double* settings, const Step& step, Key key) {
  const double probability = settings[0], threshold = settings[1], fewest = settings[2];
  const bool keep_ties = settings[3] != 0;
  const uint64_t coin = key.word(Key::kFirstCoinWord + int(settings[4]));
  if (double(coin >> 11) >= probability * 0x1p53) return;

  Row& row = work.row;
  const List& likely =
      *row.gather({probability_floor(row, total_mass(row), portable_log2(threshold))});
  Cut last = {kInfinity, 0};
  for (size_t i = 0; i < likely.size; ++i) last = wider(last, {likely.scores[i], likely.ids[i]});
  std::vector<Cut>& dropped = work.ranked;
  dropped.clear();
  for (size_t i = 0; i < likely.size; ++i) {
    const Cut token = {likely.scores[i], likely.ids[i]};
    if (keep_ties ? token.score > last.score : token.id != last.id) dropped.push_back(token);
  }
  if (dropped.empty()) return;
  if (fewest > 1 && double(count_survivors(row) - dropped.size()) < fewest) return;
  row.edit([&](auto change) {
    for (const Cut token : dropped) {
      if (std::binary_search(step.ids.begin(), step.ids.end(), token.id)) continue;
      change(token.id, [](float) { return -kInfinity; });
    }
  });
  expect(std::isfinite(row.top()));
}

// `s` holds the step's settings, in the order that operations.py gives.
inline void apply_cut(Workspace& work, const Step& step, const double* s, Key key) {
  switch (step.op) {
    case named("top_k"): return s[0] > 0 ? keep_best(work, s[0], s[1] != 0) : void();
    case named("min_p"): return min_p(work, s[0], s[1]);
    case named("typical"): return typical(work, s[0], s[1], s[2] != 0);
    case named("epsilon"): return epsilon(work, s[0], s[1]);
    case named("eta"): return eta(work, s[0], s[1]);
    case named("top_h"): return top_h(work, s[0]);
    case named("top_n_sigma"): return top_n_sigma(work, s[0]);
    case named("p_less"): return s[0] != 0 ? p_less(work) : void();
    case named("xtc"): return xtc(work, s, step, key);
    default: throw std::invalid_argument("the native core has no step of this name");
  }
}

}  // namespace tokensampler::TS_ISA
