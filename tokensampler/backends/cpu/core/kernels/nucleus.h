// The top-p cut: the shortest prefix of the ranking whose mass exceeds mulhi(share, total).
#pragma once

#include "core/kernels/band.h"
#include "core/kernels/measures.h"
#include "core/kernels/ranks.h"
#include "core/kernels/tail.h"

namespace tokensampler::TS_ISA {

struct Split {
  Mass total = 0, above = 0;
};

// A block's mass, and that above the band. Scores within it are appended, with their indices.
inline Split split_block(const float* scores, size_t first, Scale scale, float low, float high,
                         List& band) {
  ShortSum total, above;
  List::Appender inside(band);
  Ints indices = lane_numbers() + int32_t(first);
  scale.each_weight(scores, kBlock, [&](size_t i, Floats weights) {
    const Floats x = load(scores + i);
    const Ints higher = x > high;
    total.add(weights);
    above.add(or_zero(higher, weights));
    inside.add(x, indices, lane_bits(x >= low) & ~lane_bits(higher));
    indices += kLanes;
  });
  return {total.total(), above.total()};
}

// One exact pass, given two scores that hold the cut between them. Only the tokens from `low` to
// `high` are gathered. A wrong guess is noticed, and costs another pass.
inline Cut nucleus_in_band(Workspace& work, uint64_t share, float low, float high,
                           bool is_guess = true) {
  Row& row = work.row;
  const Scale scale = row.scale();
  List& band = row.new_list(row.size());
  Mass total = 0, above = 0;
  row.read_each(-kFloatMax, [&](const float* scores, size_t, size_t first) {
    const Split split = split_block(scores, first, scale, low, high, band);
    total += split.total, above += split.above;
  });
  band.finish();

  const Mass bar = mulhi(share, total);
  if (above > bar) return expect(is_guess), nucleus_in_band(work, share, high, kFloatMax, false);
  const float* weights = band.weigh(scale, work.weights);
  if (above + total_of(weights, band.size) <= bar) {
    return expect(is_guess), nucleus_in_band(work, share, -kFloatMax, low, false);
  }
  const Edge edge = work.selector.by_mass(band.scores.data(), weights, band.size, bar - above);
  return {edge.value, row.id(band.ids[edge.index])};
}

// For a nucleus too large to gather. The sample guesses the scores below which lie a little less,
// and a little more, than the mass to be dropped. Without a `total`, it guesses that too.
inline Cut wide_nucleus(Workspace& work, uint64_t share, std::optional<double> total) {
  constexpr double kMargin = 1.2;
  constexpr size_t kSampleSize = 2048;
  Sample& sample = work.sample;
  sample.take(work.row, kSampleSize);
  const double sampled = double(total_of(sample.weights(), sample.size()));
  const double dropped =
      double(~share) * 0x1p-64 * (total ? *total / sample.stands_for() : sampled);
  const auto score_at = [&](double margin, float otherwise) {
    const double bar = sampled - margin * dropped - 1;
    if (bar < 0 || bar >= sampled) return otherwise;
    return work.selector.by_mass(sample.scores(), sample.weights(), sample.size(), Mass(bar)).value;
  };
  const float low = score_at(1 / kMargin, -kFloatMax);
  return nucleus_in_band(work, share, low, score_at(kMargin, kFloatMax));
}

// The tokens from some score up, with their weights.
struct Head {
  const List& tokens;
  const float* weights;
  Mass mass;
};

// The row's mass: what lies above the ledger's edge, which is exact, and the ledger's bounds. Rough
// bounds from elsewhere may stand in for those until they have to be tightened.
struct Total {
  Ledger& ledger;
  size_t blocks;
  Mass above = 0;
  bool is_rough = false;
  Bounds rough = {};

  Bounds bounds() const {
    if (is_rough) return rough;
    const Bounds below = ledger.bounds(0, blocks);
    return {below.lower + double(above), below.gap};
  }
  void tighten(double gap) { is_rough = false, ledger.tighten(0, blocks, gap); }
  Mass exact() { return above + ledger.exact(0, blocks); }
};

// Where most blocks need an estimate, one plain pass costs half of what the ledger would.
inline double rough_mass(Row& row) {
  const Scale scale = row.scale();
  double mass = 0;
  for (size_t block = 0; block < row.blocks(); ++block) {
    mass += estimate_mass<Quality::kRough>(row.read(block), scale);
  }
  return mass;
}

// Bounds on the row's mass, given its `rough_mass`. The head's part of that is replaced by its
// exact mass, so only the tail's error is left.
inline Bounds bounds_with_head(Row& row, double rough, const Head& head) {
  double tail = rough;
  for (size_t i = 0; i < head.tokens.size; i += kBlock) {
    tail -= estimate_mass<Quality::kRough>(&head.tokens.scores[i], row.scale());
  }
  const size_t blocks = row.blocks() + 1;  // the one more is for the head's padding
  const double error = estimate_error<Quality::kRough>(tail, blocks) + kSumsRounding * rough;
  return {double(head.mass) + std::max(tail - error, 0.0), 2 * error};
}

// By how much the head outweighs the mass to be kept, if the total is at its lower bound.
inline double slack_of(const Head& head, uint64_t share, Bounds total) {
  return double(head.mass) - double(share) * 0x1p-64 * total.lower * Ledger::kSafe;
}

// A head that only just holds the cut counts as too short, since gathering more costs less than
// proving that it does.
inline bool may_hold_the_cut(const Head& head, uint64_t share, Bounds total) {
  constexpr double kLeastSlack = 0.1;  // as a share of the mass to be dropped
  return slack_of(head, share, total) > kLeastSlack * (1 - double(share) * 0x1p-64) * total.lower;
}

// Narrows the bounds on the total until they show whether the head holds the cut.
inline bool holds_the_cut(const Head& head, uint64_t share, Total& mass) {
  constexpr double kOfSlack = 0.5;
  for (;;) {
    const Bounds total = mass.bounds();
    if (!may_hold_the_cut(head, share, total)) return false;
    const double slack = slack_of(head, share, total);
    if (slack > total.gap) return true;
    mass.tighten(kOfSlack * slack);
  }
}

// The cut in a head that holds it, or nothing if the row is down to the token of the coming draw.
// The total has to be known only so well that its lower and its upper bound give the same token.
inline std::optional<Cut> nucleus_in_head(Workspace& work, uint64_t share, const Head& head,
                                          Total& mass, const ComingDraw* draw) {
  // How far to narrow the gap at a time: to this much of the room that the edge token leaves, but
  // not below this much of its weight, and always by this factor. These move only the time taken.
  constexpr double kOfRoom = 0.6, kOfWeight = 1.0 / 8, kLeastNarrowing = 4;
  const double p = double(share) * 0x1p-64;
  const List& tokens = head.tokens;
  for (;; draw = nullptr) {
    const Bounds total = mass.bounds();
    const bool exact = total.gap <= total.lower * Ledger::kTooClose;
    const Mass bar = exact ? mulhi(share, mass.exact()) : Mass(p * total.lower / Ledger::kSafe);
    const Edge edge = work.selector.by_mass(tokens.scores.data(), head.weights, tokens.size, bar);
    const Cut narrow = {edge.value, tokens.ids[edge.index]};
    if (exact || double(edge.through) > p * total.upper() * Ledger::kSafe) return narrow;
    if (const auto token = draw ? draw_early(work, tokens, narrow, *draw) : std::nullopt) {
      return keep_only(work.row, *token), std::nullopt;
    }
    const double room =
        std::max(kOfRoom * double(edge.through - bar), kOfWeight * head.weights[edge.index]);
    mass.tighten(std::min(room / p, total.gap / kLeastNarrowing));
  }
}

// The first guess at the cut lies so many bits below the mass to be dropped.
constexpr double kFirstBits = 4;

// The sample is searched in steps from so many bits down to so few.
constexpr double kFirstStep = 8, kLastStep = 0.25;

// The highest exponent up to `floor` below which, by the sample, less than `mass` lies.
inline double guess_floor(const Sample& sample, Scale scale, double floor, double mass) {
  const auto too_high = [&](double exponent) {
    return sample.mass_below(scale.top + float(exponent) / scale.factor) > mass;
  };
  if (!too_high(floor)) return floor;
  for (double step = kFirstStep; step >= kLastStep; step /= 2) {
    if (too_high(floor - step)) floor -= step;
  }
  return floor - kLastStep;
}

// The token of the coming draw, if a band about the sample's guess at the cut decides it.
inline std::optional<Cut> draw_without_head(Workspace& work, uint64_t share, double dropped_mass,
                                            const ComingDraw& draw) {
  const Scale scale = work.row.scale();
  const double highest = std::min(std::log2(dropped_mass) - kWeightBits - kFirstBits, 0.0);
  const double exponent = guess_floor(work.sample, scale, highest, dropped_mass) + kLastStep / 2;
  const auto band = band_near(work.row, share, scale.top + float(exponent) / scale.factor);
  return band ? draw_in_band(work, *band, draw) : std::nullopt;
}

// The token of the coming draw, if it is the same whether top-p keeps the whole row or only what
// the lower bound on the total makes sure of. `head` has the scores from `score` up.
inline std::optional<Cut> draw_without_total(Workspace& work, uint64_t share, const Head& head,
                                             float score, Bounds total, const ComingDraw& draw) {
  constexpr double kLeastInHead = 0.87;  // beside a heavier tail, most draws stay undecided
  if (double(head.mass) < kLeastInHead * total.lower) return std::nullopt;
  const List& tokens = head.tokens;
  const Mass bar = Mass(double(share) * 0x1p-64 * total.lower / Ledger::kSafe);
  Cut narrow = {score};
  if (head.mass > bar) {
    const Edge edge = work.selector.by_mass(tokens.scores.data(), head.weights, tokens.size, bar);
    narrow = {edge.value, tokens.ids[edge.index]};
  }
  Row& row = work.row;
  Ledger& tail = draw.temperature == row.temperature ? work.ledger : work.second_ledger;
  if (&tail != &work.ledger) tail.open(row, {row.top(), draw.temperature}, {score});
  return draw_beside_tail(work, tokens, narrow, tail, draw);
}

// Roughly the least that the row's mass can be.
inline double mass_of_maxima(Row& row) {
  const Scale scale = row.scale();
  Floats sums = {};
  scale.each_weight(row.maxima(), row.blocks(), [&](size_t, Floats weights) { sums += weights; });
  return row.maxima_are_bounds() ? kTopWeight : sum_of_lanes(sums);
}

inline Cut nucleus_of_few(Workspace& work, uint64_t share) {
  const List& all = *work.row.gather(Cut{});
  const float* weights = all.weigh(work.row.scale(), work.weights);
  const Mass bar = mulhi(share, total_of(weights, all.size));
  const Edge edge = work.selector.by_mass(all.scores.data(), weights, all.size, bar);
  return {edge.value, all.ids[edge.index]};
}

// Gathers ever lighter tokens until they hold the cut, and then answers as `nucleus_in_head` does.
// The constants were found on real rows, and no result depends on them.
inline std::optional<Cut> nucleus(Workspace& work, uint64_t share, const ComingDraw* draw) {
  constexpr double kFlat = 64;  // so many times the top weight in the blocks' maxima alone
  constexpr double kLeastStep = 1.5, kStepPerBitMissing = 3, kLongestStep = 6;  // in bits
  constexpr double kLeftOut = 0.7;  // the sample aims to leave this much of the dropped mass out
  constexpr double kWideHead = 16;  // a head of one in so many tokens costs more than a band
  constexpr double kMostDropped = 0.25;  // a band's mass grows with this, and it then fails to draw
  constexpr double kMoreBitsToSkip = 1.5;  // a longer head leaves fewer draws to the tail
  constexpr size_t kSampleSize = 1024;

  Row& row = work.row;
  if (row.size() <= 2 * Row::kFewTokens) return nucleus_of_few(work, share);
  const Scale scale = row.scale();
  const auto score_at = [&](double exponent) { return scale.top + float(exponent) / scale.factor; };
  const double dropped = double(~share) * 0x1p-64, least = mass_of_maxima(row);
  const double dropped_bits = std::log2(dropped * least) - kWeightBits;
  if (least > kFlat * kTopWeight) return wide_nucleus(work, share, {});

  // A block needs an estimate if a row of its maximum would weigh twice the mass to be dropped.
  // Rough ones are mostly enough for an early draw, and seldom for the cut itself.
  const float needs_estimate = score_at(dropped_bits + 1 - std::log2(double(row.size())));
  const bool has_long_tail = draw && 2 * row.live_blocks(needs_estimate) > row.blocks();
  const size_t most = row.size() / 3;
  Total total = {work.ledger, row.blocks()};
  std::optional<double> guessed_total, rough;
  double floor = std::min(dropped_bits - kFirstBits, 0.0);
  const bool may_skip_tail = has_long_tail && !row.is_list();
  if (may_skip_tail) floor -= kMoreBitsToSkip;
  while (floor > kLowestExponent) {
    const float score = score_floor(scale, float(floor));
    const List* tokens = row.gather({score}, most);
    if (!tokens) break;
    const float* weights = tokens->weigh(scale, work.weights);
    const Head head = {*tokens, weights, total_of(weights, tokens->size)};
    // An estimate's error grows with the mass estimated. The head's mass is known exactly, so the
    // ledger is opened on the tail alone.
    if (!guessed_total || total.is_rough ||
        total.bounds().gap > kLeftOut * dropped * *guessed_total) {
      work.ledger.open(row, scale, {score}), total.above = head.mass, total.is_rough = false;
    }
    if (may_skip_tail && !guessed_total) {
      const auto token = draw_without_total(work, share, head, score, total.bounds(), *draw);
      if (token) return keep_only(row, *token), std::nullopt;
    }
    if (has_long_tail && may_hold_the_cut(head, share, total.bounds())) {
      if (!rough) rough = rough_mass(row);
      total.rough = bounds_with_head(row, *rough, head), total.is_rough = true;
    }
    if (holds_the_cut(head, share, total)) return nucleus_in_head(work, share, head, total, draw);

    const double lower = total.bounds().lower;
    const double missing = std::max((1 - double(head.mass) / lower) / dropped, 1.0);
    const double step =
        std::min(kLeastStep + kStepPerBitMissing * std::log2(missing), kLongestStep);
    if (guessed_total) {
      floor -= step;
      continue;
    }
    Sample& sample = work.sample;
    sample.take(row, kSampleSize);
    guessed_total = std::max(double(head.mass) + sample.mass_below(score), lower);
    floor = guess_floor(sample, scale, floor - step, kLeftOut * dropped * *guessed_total);
    const double count = sample.count_from(score_at(floor));
    if (draw && !row.is_list() && dropped < kMostDropped && count * kWideHead > row.size()) {
      const auto token = draw_without_head(work, share, dropped * *guessed_total, *draw);
      if (token) return keep_only(row, *token), std::nullopt;
      work.ledger.open(row, scale, {score});  // `draw_without_head` has overwritten the ledger
    }
    if (count > double(most)) break;
  }
  return wide_nucleus(work, share, guessed_total);
}

}  // namespace tokensampler::TS_ISA
