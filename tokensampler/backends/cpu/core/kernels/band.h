// The token after a wide top-p, from estimates alone: no cut is found, and no head is gathered.
//
// Rough sums show that the cut lies between two scores. As in early.h, a fork of the draw is then
// decided if it goes the same way whichever side holds all the mass between those scores.
#pragma once

#include "core/kernels/early.h"

namespace tokensampler::TS_ISA {

// The cut keeps every score from `high` up, and none below `low`.
struct Band {
  float low, high;
};

// Bounds on the mass below a score over that from it up.
struct Odds {
  double least, most;

  double bits() const { return std::log2(least * most) / 2; }
};

// The odds at both ends of a band, from one pass.
inline std::pair<Odds, Odds> odds_at(Row& row, Band band) {
  const Scale scale = row.scale();
  double total = 0, below_low = 0, below_high = 0;
  row.read_each(-kFloatMax, [&](const float* scores, size_t, size_t) {
    Floats all = {}, under_low = {}, under_high = {};
    TS_UNROLL
    for (size_t i = 0; i < kBlock; i += kLanes) {
      const Floats x = pinned(load(scores + i)), weights = weights_on_a_line(x, scale);
      all = pinned(all + weights);
      under_low = pinned(under_low + or_zero(x < band.low, weights));
      under_high = pinned(under_high + or_zero(x < band.high, weights));
    }
    total += sum_of_lanes(all);
    below_low += sum_of_lanes(under_low), below_high += sum_of_lanes(under_high);
  });
  const auto odds = [&](double below) {
    const double rounding = kSumsRounding * total, above = (total - below) * kLineCentre;
    below *= kLineCentre;
    const double above_error = estimate_error<Quality::kRough>(above, row.blocks()) + rounding;
    const double below_error = estimate_error<Quality::kRough>(below, row.blocks());
    return Odds{std::max(below - below_error, 0.0) / (above + above_error),
                (below + below_error) / std::max(above - above_error, 1.0)};
  };
  return {odds(below_low), odds(below_high)};
}

// A narrow band that holds the cut, if one is found near the guess. The prefix that top-p keeps
// ends among the scores at which the odds pass (1 - p) / p. In bits, the odds rise with the score
// nearly in a line, so each try is aimed from the last. The constants move only the time taken.
inline std::optional<Band> band_near(Row& row, uint64_t share, float guess) {
  constexpr int kTries = 3;
  constexpr double kFirstReach = 0.3;             // in bits of weight, each way
  constexpr double kReach = 0.15, kWidest = 0.5;  // in bits of the odds
  const Scale scale = row.scale();
  const double wanted = (double(~share) + 1) / double(share);
  double centre = guess, reach = kFirstReach / scale.factor;
  for (int tries = 1;; ++tries) {
    // The top token is always kept, so that some mass is sure.
    const Band band = {limit_float(centre - reach),
                       std::min(limit_float(centre + reach), scale.top)};
    const auto [low, high] = odds_at(row, band);
    const double rise = high.bits() - low.bits();
    if (low.most < wanted && wanted <= high.least && (rise <= kWidest || tries > 1)) return band;
    const double slope = rise / (double(band.high) - band.low);
    if (tries == kTries || !(slope > 0 && std::isfinite(slope))) return std::nullopt;
    centre = band.low + (std::log2(wanted) - low.bits()) / slope, reach = kReach / slope;
  }
}

// The token, if it is the same for every cut in the band. The row must not be a list.
inline std::optional<Cut> draw_in_band(Workspace& work, Band band, const ComingDraw& draw) {
  Row& row = work.row;
  const Scale scale(row.top(), draw.temperature);
  Ledger &sure = work.ledger, &possible = work.second_ledger;
  sure.open(row, scale, {band.high, true}), possible.open(row, scale, {band.low, true});
  size_t low = 0, high = row.blocks();
  while (high - low > 1) {
    const int bit = highest_bit(low ^ (high - 1));
    const size_t middle = low + (size_t{1} << bit);
    const uint64_t word = draw.key.word(bit + kBlockBits);
    const bool must_go_left = bounds_go_left(sure, possible, low, middle, high, word);
    if (!must_go_left && bounds_go_left(possible, sure, low, middle, high, word)) return {};
    (must_go_left ? high : low) = middle;
  }
  return draw_in_block(work, low, {band.high}, {band.low}, draw);
}

}  // namespace tokensampler::TS_ISA
