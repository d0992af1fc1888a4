// Finds the token at which the running count or mass of the ranking passes a bar, without a sort
// of the row. Each round splits a range of ranks into THREADS slices and keeps the bar's slice.
#include "sweep.h"

namespace tokensampler {

TS_CONSTANT u32 MOST_ROUNDS = (32 + ID_BITS) / THREAD_BITS;

struct Slice {
  u64 low, high, amount;
};

// Of the lanes' slices, which are in the order of the ranking, keeps the one with the bar.
TS_FUNCTION Search narrow(Selector selector, Search search, Slice slice) {
  TS_SHARED u64* chosen = selector.space->chosen;
  const Sums sums = group_sums(selector.group, slice.amount);
  const u64 bar = search.share != 0 ? mulhi64(search.share, sums.total) : search.bar;
  if (sums.before <= bar && bar - sums.before < slice.amount) {
    chosen[0] = slice.low;
    chosen[1] = slice.high;
    chosen[2] = bar - sums.before;
  }
  sync_group();
  Search rest = {0, 0, 0, 0, search.scale, search.bin};
  if (bar < sums.total) {
    rest.low = chosen[0];
    rest.high = chosen[1];
    rest.bar = chosen[2];
  }
  return rest;
}

// Of `count` candidates, the one that comes after `place` others; `place` may differ by lane.
TS_FUNCTION u64 candidate_at(Selector selector, u32 count, u32 place) {
  TS_SHARED Workspace* space = selector.space;
  const u32 lane = selector.group.lane;
  if (lane < count) {
    const u64 rank = space->candidates[lane];
    u32 before = 0;
    for (u32 i = 0; i < count; ++i) {
      before += space->candidates[i] + (i < lane ? 1u : 0u) > rank ? 1u : 0u;
    }
    space->ordered[before] = rank;
  }
  sync_group();
  return place < count ? space->ordered[place] : u64(0);
}

// This lane's bin, shrunk to the keys that it holds: ties are thus isolated in one round.
TS_FUNCTION Slice binned_slice(Selector selector, Search search, u32 shift) {
  const Bin bin = read_bin(selector.space->bins, selector.group.lane);
  const u64 high = search.high - (u64(selector.group.lane) << shift);
  const u64 low = high - lesser((u64(1) << shift) - 1, high - search.low);
  const Slice slice = {greater(low, rank_of(bin.worst_key, selector.row.scores.size - 1)),
                       lesser(high, rank_of(bin.best_key, 0)), bin.amount};
  return slice;
}

TS_FUNCTION bool is_held(Selector selector, Search search) {
  return selector.held->low <= search.low && search.high <= selector.held->high;
}

// A later cut of few tokens, such as top-p after top-k, finds them held and reads nothing.
TS_FUNCTION Slice slice_of(Selector selector, Search search) {
  if (!is_held(selector, search)) {
    const u32 shift = greater(bit_length(search.high - search.low), u32(THREAD_BITS)) - THREAD_BITS;
    sweep_range(selector, search, shift);
    const u32 found = read_counter(&selector.space->found);
    if (found > THREADS) return binned_slice(selector, search, shift);
    const Held held = {search.low, search.high, candidate_at(selector, found, selector.group.lane)};
    *selector.held = held;
  }
  const u64 rank = selector.held->rank;
  const bool is_in_range = search.low <= rank && rank <= search.high;
  const Slice slice = {rank, rank,
                       is_in_range ? amount_of(rank, selector.survey.top, search.scale) : u64(0)};
  return slice;
}

// The rank of the token that passes the bar, or 0 if none does. With `keep_ties`, only its key
// is right.
TS_FUNCTION u64 select_rank(Selector selector, Search search, bool keep_ties) {
  for (u32 turn = 0; turn < MOST_ROUNDS; ++turn) {
    if (search.low == search.high || (keep_ties && all_tie(search))) break;
    search = narrow(selector, search, slice_of(selector, search));
  }
  return search.low;
}

}  // namespace tokensampler
