// The top-p cut: the shortest prefix of the ranking whose mass exceeds mulhi(share, total).
#pragma once

#include "core/kernels/measures.h"
#include "core/kernels/workspace.h"

namespace tokensampler::TS_ISA {

// One exact pass, given two scores that hold the cut between them. Only the tokens from `low` to
// `high` are gathered. A wrong guess is noticed, and costs another pass.
inline Cut nucleus_in_band(Workspace& work, uint64_t share, float low, float high) {
  Row& row = work.row;
  const Scale scale = row.scale();
  List& band = row.new_list(row.size());
  Mass total = 0, above = 0;
  row.read_each(-kFloatMax, [&](const float* scores, size_t count, size_t first) {
    ShortSum all, higher;
    for (size_t i = 0; i < count; i += kLanes) {
      const Floats x = load(scores + i), weights = scale.unrounded(x);
      all.add(weights);
      higher.add(or_zero(x > high, weights));
    }
    total += all.total(), above += higher.total();
    row.append_to(band, scores, count, first, [=](size_t i) {
      const Floats x = load(scores + i);
      return (x >= low) & (x <= high);
    });
  });
  band.finish();

  const Mass bar = mulhi(share, total);
  if (above > bar) return nucleus_in_band(work, share, high, kFloatMax);
  const float* weights = band.weigh(scale, work.weights);
  if (above + total_of(weights, band.size) <= bar) {
    return nucleus_in_band(work, share, -kFloatMax, low);
  }
  const Edge edge = work.selector.by_mass(band.scores.data(), weights, band.size, bar - above);
  return {edge.value, band.ids[edge.index]};
}

// For a nucleus too large to gather. A sample of the row guesses the scores below which a little
// less, and a little more, than `tail` of the mass lies; light tokens sample well.
inline Cut wide_nucleus(Workspace& work, uint64_t share, double tail) {
  constexpr size_t kSamples = 2048;
  constexpr double kMargin = 1.25;
  Row& row = work.row;
  const size_t step = row.size() / kSamples | 1;
  List& sample = row.new_list(row.size() / step + 1);
  for (size_t index = step / 2; index < row.size(); index += step) sample.push(row.at(index), 0);
  sample.finish();
  const float* weights = sample.weigh(row.scale(), work.weights);
  const double total = double(total_of(weights, sample.size));
  const auto score_with_tail = [&](double mass, float otherwise) {
    const double bar = total - mass / double(step) - 1;
    if (bar < 0 || bar >= total) return otherwise;
    return work.selector.by_mass(sample.scores.data(), weights, sample.size, Mass(bar)).value;
  };
  const float low = score_with_tail(tail / kMargin, -kFloatMax);
  return nucleus_in_band(work, share, low, score_with_tail(tail * kMargin, kFloatMax));
}

// The cut within a head of the ranking that surely holds it. The total has to be known only so well
// that its lower and its upper bound give the same token.
inline Cut narrow_nucleus(Workspace& work, uint64_t share, const List& head, const float* weights) {
  Ledger& ledger = work.ledger;
  const size_t blocks = work.row.blocks();
  const double p = double(share) * 0x1p-64, safe = 1 + 4 * Ledger::kSumError;
  for (;;) {
    const Bounds total = ledger.bounds(0, blocks);
    const bool exact = total.gap <= total.lower * 64 * Ledger::kSumError;
    const Mass bar = exact ? mulhi(share, ledger.exact(0, blocks)) : Mass(p * total.lower / safe);
    const Edge edge = work.selector.by_mass(head.scores.data(), weights, head.size, bar);
    if (exact || double(edge.through) > p * total.upper() * safe) {
      return {edge.value, head.ids[edge.index]};
    }
    ledger.tighten(0, blocks, std::min(total.gap, double(weights[edge.index])) / 8);
  }
}

inline Cut nucleus(Workspace& work, uint64_t share) {
  Row& row = work.row;
  const Scale scale = row.scale();
  if (row.size() <= row.list_limit()) {
    const List& all = *row.gather(Cut{});
    const float* weights = all.weigh(scale, work.weights);
    const Mass bar = mulhi(share, total_of(weights, all.size));
    const Edge edge = work.selector.by_mass(all.scores.data(), weights, all.size, bar);
    return {edge.value, all.ids[edge.index]};
  }

  // Bound the total to within a part of the tail that the cut will drop.
  const double p = double(share) * 0x1p-64;
  work.ledger.open(row);
  Bounds total = work.ledger.bounds(0, row.blocks());
  while (total.gap > (1 - p) / 2 * total.lower) {
    work.ledger.tighten(0, row.blocks(), (1 - p) / 4 * total.lower);
    total = work.ledger.bounds(0, row.blocks());
  }

  // Gather ever lighter tokens until they hold more than the bar can be.
  const double tail = (1 - p) * total.lower;
  const double highest_bar = p * total.upper() * (1 + 4 * Ledger::kSumError);
  for (float floor = std::min(float(std::log2(tail)) - kWeightBits - 4, 0.0f);
       floor > kLowestExponent; floor -= 3) {
    const List* head = row.gather({score_floor(scale, floor)}, row.list_limit());
    if (!head) break;
    const float* weights = head->weigh(scale, work.weights);
    if (double(total_of(weights, head->size)) > highest_bar) {
      return narrow_nucleus(work, share, *head, weights);
    }
  }
  return wide_nucleus(work, share, tail);
}

}  // namespace tokensampler::TS_ISA
