// Finds the token at which the running count or mass of the ranking passes a bar, without a sort
// of the row. Each round splits a range of ranks into THREADS slices and keeps the bar's slice.
#include "row.h"

namespace tokensampler {

TS_CONSTANT u32 MOST_ROUNDS = (32 + ID_BITS) / THREAD_BITS;
TS_CONSTANT float BY_COUNT = 0.0f;  // in place of a scale

struct Search {
  u64 low, high;  // ranks, inclusive; both 0 if the bar is never passed
  u64 bar;        // less all that ranks above the range
  u64 share;      // if not 0, the bar is still to be set to this share of the range's total
  float scale;
};

struct Slice {
  u64 low, high, amount;
};

// Memory for `Selector`.
TS_CONSTANT u32 SELECTOR_COUNTERS = TALLY_COUNTERS + 2 * THREADS + 1;
TS_CONSTANT u32 SELECTOR_WORDS = 2 * THREADS + 3;

struct Selector {
  Group group;
  Row row;
  Survey survey;
  TS_SHARED Counter* tally;
  TS_SHARED Counter* best_keys;   // of each bin
  TS_SHARED Counter* worst_keys;  // inverted
  TS_SHARED Counter* found;       // how many tokens are in the range; exact up to THREADS
  TS_SHARED u64* candidates;      // those tokens, if they are so few
  TS_SHARED u64* ordered;
  TS_SHARED u64* chosen;  // low, high and bar of the slice that is kept
};

TS_FUNCTION Selector selector_of(Group group, Row row, Survey survey, TS_SHARED Counter* counters,
                                 TS_SHARED u64* words) {
  TS_SHARED Counter* keys = counters + TALLY_COUNTERS;
  const Selector selector = {group,
                             row,
                             survey,
                             counters,
                             keys,
                             keys + THREADS,
                             keys + 2 * THREADS,
                             words,
                             words + THREADS,
                             words + 2 * THREADS};
  return selector;
}

TS_FUNCTION u64 amount_of(u64 rank, u64 top, float scale) {
  return scale == BY_COUNT ? u64(1) : weight_of(rank, top, scale);
}

// Of the lanes' slices, which are in the order of the ranking, keeps the one with the bar.
TS_FUNCTION Search narrow(Selector selector, Search search, Slice slice) {
  const Sums sums = group_sums(selector.group, slice.amount);
  const u64 bar = search.share != 0 ? mulhi64(search.share, sums.total) : search.bar;
  if (sums.before <= bar && bar - sums.before < slice.amount) {
    selector.chosen[0] = slice.low;
    selector.chosen[1] = slice.high;
    selector.chosen[2] = bar - sums.before;
  }
  sync_group();
  Search rest = {0, 0, 0, 0, search.scale};
  if (bar < sums.total) {
    rest.low = selector.chosen[0];
    rest.high = selector.chosen[1];
    rest.bar = selector.chosen[2];
  }
  return rest;
}

// Tallies the tokens of the range in bins of 2^shift ranks, and lists the first THREADS found.
TS_FUNCTION void sweep(Selector selector, Search search, u32 shift) {
  const u32 lane = selector.group.lane;
  const bool all_tie = key_of(search.low) == key_of(search.high);  // then it is a range of ids
  const u32 first = all_tie ? id_of(search.high) / TILE_SIZE : 0;
  const u32 last =
      lesser(all_tie ? id_of(search.low) / TILE_SIZE : LAST_ID, selector.row.tiles - 1);
  u32 slot = 0;
  for (u32 part = first; part <= last; ++part) {
    if (lane_key(selector.row, selector.survey, part, lane) < key_of(search.low)) continue;
    for (u32 step = 0; step < LANE_SIZE; ++step) {
      const u64 rank = read_rank(selector.row.scores, id_in(part, lane, step));
      if (rank < search.low || rank > search.high) continue;
      if (slot < THREADS) slot = add_to_counter(selector.found, 1);
      if (slot < THREADS) selector.candidates[slot] = rank;
      const u32 bin = u32((search.high - rank) >> shift);
      add_to_bin(selector.tally, bin, amount_of(rank, selector.survey.top, search.scale));
      raise_counter(selector.best_keys + bin, key_of(rank));
      raise_counter(selector.worst_keys + bin, ~key_of(rank));
    }
  }
}

// Of `count` distinct candidates, the one with `place` better ones; `place` may differ by lane.
TS_FUNCTION u64 candidate_at(Selector selector, u32 count, u32 place) {
  if (selector.group.lane < count) {
    const u64 rank = selector.candidates[selector.group.lane];
    u32 better = 0;
    for (u32 i = 0; i < count; ++i) better += selector.candidates[i] > rank ? 1u : 0u;
    selector.ordered[better] = rank;
  }
  sync_group();
  return place < count ? selector.ordered[place] : u64(0);
}

// This lane's bin, shrunk to the keys that it holds: ties are thus isolated in one round.
TS_FUNCTION Slice binned_slice(Selector selector, Search search, u32 shift) {
  const u32 bin = selector.group.lane;
  const u64 high = search.high - (u64(bin) << shift);
  const u64 low = high - lesser((u64(1) << shift) - 1, high - search.low);
  const u64 best = rank_of(read_counter(selector.best_keys + bin), 0);
  const u64 worst = rank_of(~read_counter(selector.worst_keys + bin), selector.row.scores.size - 1);
  const Slice slice = {greater(low, worst), lesser(high, best), read_bin(selector.tally, bin)};
  return slice;
}

TS_FUNCTION Slice slice_of(Selector selector, Search search) {
  const u32 lane = selector.group.lane;
  const u32 shift = greater(bit_length(search.high - search.low), u32(THREAD_BITS)) - THREAD_BITS;
  clear_bin(selector.tally, lane);
  set_counter(selector.best_keys + lane, 0);
  set_counter(selector.worst_keys + lane, 0);
  if (lane == 0) set_counter(selector.found, 0);
  sync_group();
  sweep(selector, search, shift);
  sync_group();
  const u32 found = read_counter(selector.found);
  const u32 listed = found <= THREADS ? found : 0;
  const u64 rank = candidate_at(selector, listed, lane);
  if (found > THREADS) return binned_slice(selector, search, shift);
  const u64 amount = lane < listed ? amount_of(rank, selector.survey.top, search.scale) : u64(0);
  const Slice slice = {rank, rank, amount};
  return slice;
}

// The rank of the token that passes the bar, or 0 if none does. With `keep_ties`, only its key
// is right.
TS_FUNCTION u64 select_rank(Selector selector, Search search, bool keep_ties) {
  for (u32 turn = 0; turn < MOST_ROUNDS; ++turn) {
    const bool all_tie = key_of(search.low) == key_of(search.high);
    if (search.low == search.high || (keep_ties && all_tie)) break;
    search = narrow(selector, search, slice_of(selector, search));
  }
  return search.low;
}

}  // namespace tokensampler
