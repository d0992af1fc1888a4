// The best tokens of a row, by count.
#pragma once

#include "core/kernels/workspace.h"

namespace tokensampler::TS_ISA {

// The first token with the top score, which must not be -inf.
inline Cut best_token(Row& row) {
  const float top = row.top();
  std::optional<Cut> best;
  row.each_block(top, [&](size_t block) {
    const float* scores = row.read(block);
    for (size_t i = 0; i < kBlock && !best; i += kLanes) {
      if (const unsigned bits = lane_bits(load(scores + i) == top)) {
        const size_t place = i + __builtin_ctz(bits);
        // -0 equals +0, so `top` may have the other sign. Report the row's own bits.
        const float score = scores[place];
        best = {score == top ? score : top, row.id(block * kBlock + place)};
      }
    }
    return !best;
  });
  expect(best.has_value());
  return *best;
}

inline void keep_only(Row& row, Cut token) {
  List& list = row.new_list(1);
  list.push(token.score, token.id);
  list.finish();
  row.adopt_list();
}

// The cut that keeps the best k survivors, or all if there are no more.
inline Cut best_cut(Workspace& work, double k, bool keep_ties) {
  Row& row = work.row;
  if (k >= double(row.size())) return {};
  if (k == 1) return best_token(row).with_ties(keep_ties);
  const size_t count = size_t(k);
  constexpr size_t kMostGrowth = 4;
  constexpr size_t kFirstPart = 5;  // a first guess stays within one of so many parts of the row

  // The best k blocks each hold a token as good as the last one's maximum, so nothing that ranks
  // below that token is needed, and no other block is read. With fewer blocks, it may still do.
  // Where the maxima are only bounds, more blocks are tried until they hold enough.
  Cut enough;
  if (row.size() > Row::kFewTokens) {
    const size_t live = row.live_blocks();
    const size_t guess = size_t(row.blocks_per_token() * double(count));
    for (size_t best = std::max(count, std::min(guess, live / kFirstPart));;) {
      best = std::min(best, live);
      const Edge edge = work.selector.by_count(row.maxima(), row.blocks(), best - 1);
      const size_t last = edge.index * kBlock + row.length(edge.index) - 1;
      enough = Cut{edge.value, row.id(last)}.with_ties(keep_ties);
      const size_t found = row.gather(enough)->size;
      if (found >= count) break;
      enough = {};
      if (best == live) break;
      best *= std::min(count / (found + 1) + 2, kMostGrowth);
    }
  }
  const List& list = *row.gather(enough);
  if (list.size <= count) return enough;
  const Edge edge = work.selector.by_count(list.scores.data(), list.size, count - 1);
  return Cut{edge.value, list.ids[edge.index]}.with_ties(keep_ties);
}

inline void keep_best(Workspace& work, double k, bool keep_ties = false) {
  if (k == 1 && !keep_ties) return keep_only(work.row, best_token(work.row));
  work.row.keep(best_cut(work, k, keep_ties));
}

// The best `count` survivors in order. Only they are sorted.
inline const std::vector<Cut>& rank_best(Workspace& work, size_t count) {
  const List& list = *work.row.gather(best_cut(work, double(count), false));
  expect(0 < list.size && list.size <= count);
  work.ranked.resize(list.size);
  for (size_t i = 0; i < list.size; ++i) {
    work.ranked[i] = {list.scores[i], list.ids[i]};
    expect(std::isfinite(list.scores[i]));
  }
  std::sort(work.ranked.begin(), work.ranked.end(), [](Cut a, Cut b) { return !a.covers(b); });
  return work.ranked;
}

}  // namespace tokensampler::TS_ISA
