// The top-p cut: the shortest prefix of the ranking whose mass exceeds mulhi(share, total).
#pragma once

#include "core/kernels/measures.h"
#include "core/kernels/workspace.h"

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

// For a nucleus too large to gather. A sample of the row guesses the scores below which lie a
// little less, and a little more, than the mass to be dropped; light tokens sample well.
inline Cut wide_nucleus(Workspace& work, uint64_t share, double least_total) {
  constexpr size_t kSamples = 2048;
  constexpr double kMargin = 1.2;
  Row& row = work.row;
  const size_t step = row.size() / kSamples | 1;
  List& sample = row.new_list(row.size() / step + 1);
  for (size_t index = step / 2; index < row.size(); index += step) sample.push(row.at(index), 0);
  sample.finish();
  const float* weights = sample.weigh(row.scale(), work.weights);
  const double sampled = double(total_of(weights, sample.size));
  const bool total_is_known = work.ledger.bounds(0, row.blocks()).gap < least_total;
  const double total = total_is_known ? least_total / double(step) : sampled;
  const auto score_at = [&](double margin, float otherwise) {
    const double bar = sampled - margin * (double(~share) * 0x1p-64) * total - 1;
    if (bar < 0 || bar >= sampled) return otherwise;
    return work.selector.by_mass(sample.scores.data(), weights, sample.size, Mass(bar)).value;
  };
  const float low = score_at(1 / kMargin, -kFloatMax);
  return nucleus_in_band(work, share, low, score_at(kMargin, kFloatMax));
}

// The cut, if it lies within this head of the ranking. The total has to be known only so well that
// its lower and its upper bound give the same token.
inline std::optional<Cut> nucleus_in_head(Workspace& work, uint64_t share, const List& head,
                                          const float* weights, Mass head_mass, Bounds& total) {
  Ledger& ledger = work.ledger;
  const size_t blocks = work.row.blocks();
  const double p = double(share) * 0x1p-64, safe = 1 + 4 * Ledger::kSumError;
  for (;; total = ledger.bounds(0, blocks)) {
    const bool exact = total.gap <= total.lower * 64 * Ledger::kSumError;
    const Mass bar = exact ? mulhi(share, ledger.exact(0, blocks)) : Mass(p * total.lower / safe);
    if (head_mass <= bar) return std::nullopt;
    const Edge edge = work.selector.by_mass(head.scores.data(), weights, head.size, bar);
    if (exact || double(edge.through) > p * total.upper() * safe) {
      return Cut{edge.value, head.ids[edge.index]};
    }
    const double room = std::max(0.6 * double(edge.through - bar), weights[edge.index] / 8.0);
    ledger.tighten(0, blocks, std::min(room / p, total.gap / 4));
  }
}

inline Cut nucleus(Workspace& work, uint64_t share) {
  Row& row = work.row;
  const Scale scale = row.scale();
  if (row.size() <= 2 * Row::kFewTokens) {
    const List& all = *row.gather(Cut{});
    const float* weights = all.weigh(scale, work.weights);
    const Mass bar = mulhi(share, total_of(weights, all.size));
    const Edge edge = work.selector.by_mass(all.scores.data(), weights, all.size, bar);
    return {edge.value, all.ids[edge.index]};
  }

  work.ledger.open(row);
  Bounds total = work.ledger.bounds(0, row.blocks());
  const bool flat = total.lower > 64.0 * kTopWeight;  // so many blocks come near the top score
  const double dropped = double(~share) * 0x1p-64;

  // Gather ever lighter tokens. The more mass is still missing, the further the next step goes.
  double floor = std::min(std::log2(dropped * total.lower) - kWeightBits - 3, 0.0);
  while (!flat && floor > kLowestExponent) {
    const List* head = row.gather({score_floor(scale, float(floor))}, row.size() / 4);
    if (!head) break;
    const float* weights = head->weigh(scale, work.weights);
    const Mass mass = total_of(weights, head->size);
    if (const auto cut = nucleus_in_head(work, share, *head, weights, mass, total)) return *cut;
    const double missing = std::max((1 - double(mass) / total.lower) / dropped, 1.0);
    floor -= std::min(1.5 + 3 * std::log2(missing), 6.0);
  }
  return wide_nucleus(work, share, total.lower);
}

}  // namespace tokensampler::TS_ISA
