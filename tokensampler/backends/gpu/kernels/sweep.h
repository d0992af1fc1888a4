// One group visits the tokens of a range of ranks. It first lists where they can be, and then
// spreads those scores evenly over its threads, so that no thread waits for another's loads.
#include "histogram.h"

namespace tokensampler {

struct Search {
  u64 low, high;  // ranks, inclusive; both 0 if the bar is never passed
  u64 bar;        // less all that ranks above the range
  u64 share;      // if not 0, the bar is still to be set to this share of the range's total
  float scale;
  u32 bin;  // the bin of the histograms that lists the whole range, or else LAST_BIN
};

// The tokens of the last range that had no more than THREADS: one for each lane, best first.
struct Held {
  u64 low, high;
  u64 rank;  // 0 in the lanes that are left over
};

TS_CONSTANT u32 LIST_SIZE = 4 * THREADS;

// The memory of the group that looks for a row's cuts.
struct Workspace {
  Atomic bins[BIN_COUNTERS];
  Atomic found;                  // how many tokens are in the range; exact up to THREADS
  Atomic live_runs, live_lanes;  // how many have been listed during this sweep
  u32 runs[LIST_SIZE], lanes[LIST_SIZE];
  u64 candidates[THREADS];  // the tokens found, if they are so few
  u64 ordered[THREADS];
  u64 chosen[3];  // low, high and bar of the slice that is kept
};

struct Selector {
  Group group;
  Row row;
  Survey survey;
  const TS_DEVICE Histogram* histograms;  // of this row's tiles
  TS_SHARED Workspace* space;
  TS_OWN Held* held;
};

// Tokens go into bins of 2^shift ranks. Only the tiles from `first` up to `end` can have any.
struct Sweep {
  Search search;
  u32 shift, first, end;
  u32 slot;  // the last that this lane took among the candidates
};

TS_FUNCTION bool all_tie(Search search) { return key_of(search.low) == key_of(search.high); }

TS_FUNCTION void visit(Selector selector, TS_OWN Sweep* sweep, u32 id) {
  const u64 rank = read_rank(selector.row.scores, id);
  if (rank < sweep->search.low || rank > sweep->search.high) return;
  if (sweep->slot < THREADS) sweep->slot = add_to_counter(&selector.space->found, 1);
  if (sweep->slot < THREADS) selector.space->candidates[sweep->slot] = rank;
  const Bin token = {amount_of(rank, selector.survey.top, sweep->search.scale), key_of(rank),
                     key_of(rank)};
  add_to_bin(selector.space->bins, u32((sweep->search.high - rank) >> sweep->shift), token);
}

// Visits the lanes that reach the range, of `count` listed runs. `before` lanes were listed earlier
// in this sweep. Returns how many have been by the end.
TS_FUNCTION u32 sweep_runs(Selector selector, TS_OWN Sweep* sweep, const TS_SHARED u32* runs,
                           u32 count, u32 before) {
  TS_SHARED Workspace* space = selector.space;
  for (u32 i = selector.group.lane; i < count * SIDE; i += THREADS) {
    const u32 part = runs[i / SIDE] / SIDE, lane = runs[i / SIDE] % SIDE + i % SIDE * SIDE;
    if (lane_key(selector.row, selector.survey, part, lane) >= key_of(sweep->search.low)) {
      space->lanes[add_to_counter(&space->live_lanes, 1) - before] = id_in(part, lane, 0);
    }
  }
  sync_group();
  const u32 live = read_counter(&space->live_lanes) - before;
  for (u32 i = selector.group.lane; i < live * LANE_SIZE; i += THREADS) {
    visit(selector, sweep, space->lanes[i % live] + i / live * THREADS);
  }
  sync_group();
  return before + live;
}

// A run or a lane whose best score is below the range has no token in it.
TS_FUNCTION void sweep_surveyed(Selector selector, TS_OWN Sweep* sweep) {
  TS_SHARED Workspace* space = selector.space;
  u32 runs_before = 0, lanes_before = 0;
  for (u32 start = sweep->first * SIDE; start < sweep->end * SIDE; start += LIST_SIZE) {
    const u32 end = lesser(start + LIST_SIZE, sweep->end * SIDE);
    for (u32 run = start + selector.group.lane; run < end; run += THREADS) {
      if (run_top(selector.row, selector.survey, run) >= sweep->search.low) {
        space->runs[add_to_counter(&space->live_runs, 1) - runs_before] = run;
      }
    }
    sync_group();
    const u32 live = read_counter(&space->live_runs) - runs_before;
    runs_before += live;
    if (live == 0) sync_group();  // all have read the counter before any adds to it again
    for (u32 done = 0; done < live; done += LIST_SIZE / SIDE) {
      const u32 count = lesser(live - done, LIST_SIZE / SIDE);
      lanes_before = sweep_runs(selector, sweep, space->runs + done, count, lanes_before);
    }
  }
}

// Each tile's histogram lists its tokens of the bin. They are numbered through THREADS tiles at a
// time, and a thread finds the tile of each of its numbers by bisection.
TS_FUNCTION void sweep_listed(Selector selector, TS_OWN Sweep* sweep) {
  TS_SHARED u32* befores = selector.space->runs;
  TS_SHARED u32* starts = selector.space->lanes;
  const u32 lane = selector.group.lane, bin = sweep->search.bin;
  for (u32 first = sweep->first; first < sweep->end; first += THREADS) {
    u32 start = 0, count = 0;
    if (first + lane < sweep->end) {
      start = selector.histograms[first + lane].starts[bin];
      count = selector.histograms[first + lane].starts[bin + 1] - start;
    }
    const Sums sums = group_sums(selector.group, count);
    befores[lane] = u32(sums.before);
    starts[lane] = start;
    sync_group();
    for (u32 i = lane; i < sums.total; i += THREADS) {
      u32 index = 0;
      for (u32 step = THREADS / 2; step != 0; step /= 2) {
        if (befores[index + step] <= i) index += step;
      }
      const u32 offset =
          selector.histograms[first + index].offsets[starts[index] + i - befores[index]];
      visit(selector, sweep, (first + index) * TILE_SIZE + offset);
    }
    sync_group();
  }
}

// Sums the tokens of the range in bins of 2^shift ranks, and lists the first THREADS found.
TS_FUNCTION void sweep_range(Selector selector, Search search, u32 shift) {
  TS_SHARED Workspace* space = selector.space;
  clear_bin(space->bins, selector.group.lane);
  if (selector.group.lane == 0) {
    set_counter(&space->found, 0);
    set_counter(&space->live_runs, 0);
    set_counter(&space->live_lanes, 0);
  }
  Sweep sweep = {search, shift, 0, selector.row.tiles, 0};
  if (all_tie(search)) {  // then it is a range of ids
    sweep.first = id_of(search.high) / TILE_SIZE;
    sweep.end = lesser(id_of(search.low) / TILE_SIZE + 1, sweep.end);
  }
  sync_group();
  if (search.bin == LAST_BIN) {
    sweep_surveyed(selector, &sweep);
  } else {
    sweep_listed(selector, &sweep);
  }
}

}  // namespace tokensampler
