// Top-k, top-p and min-p, as in reference/cuts.py. Each keeps a prefix of the ranking, so a chain
// of them comes to one rank.
#include "select.h"

namespace tokensampler {

// Sums the tiles' histograms for SIDE runs of bins, and then for the SIDE bins of the bar's run.
// SIDE lanes share each sum. In the result, `low` is the bar's bin plus 1, or 0 if there is none.
TS_FUNCTION Search narrow_to_index(Selector selector, Search search) {
  const u32 lane = selector.group.lane;
  u32 first = 0;
  for (u32 level = 0; level < 2; ++level) {
    u64 amount = 0;
    for (u32 part = lane % SIDE; part < selector.row.tiles; part += SIDE) {
      const TS_DEVICE Histogram* histogram = selector.histograms + part;
      amount += (level == 0 ? histogram->run_amounts : histogram->amounts)[first + lane / SIDE];
    }
    group_sums(selector.group, amount);
    const Slice slice = {first + lane + 1, 0,
                         lane < SIDE ? result_of_run(selector.group, lane) : u64(0)};
    search = narrow(selector, search, slice);
    if (search.low == 0) break;
    first = u32(search.low - 1) * SIDE;
  }
  return search;
}

// Narrows a search of the whole row to one bin of the histograms. If all its tokens tie, they rank
// by id, so it goes on to the bar's tile.
TS_FUNCTION Search narrow_to_bin(Selector selector, Search search) {
  search = narrow_to_index(selector, search);
  if (search.low == 0) return search;
  search.bin = u32(search.low - 1);
  const u32 share = (selector.row.tiles + THREADS - 1) / THREADS;  // of the tiles, for each lane
  const u32 first = selector.group.lane * share, end = lesser(first + share, selector.row.tiles);
  Bin bin = {0, MASKED_KEY, INFINITE_KEY};
  for (u32 part = first; part < end; ++part) {
    const u64 amount = selector.histograms[part].amounts[search.bin];
    if (amount == 0) continue;
    const u64 keys = selector.histograms[part].keys[search.bin];
    bin.amount += amount;
    bin.best_key = greater(bin.best_key, high_half(keys));
    bin.worst_key = lesser(bin.worst_key, u32(keys));
  }
  const u32 best_key = u32(group_max(selector.group, bin.best_key));
  search.high = rank_of(best_key, 0);
  search.low = cut_at(u32(group_min(selector.group, bin.worst_key)));
  if (!all_tie(search)) return search;
  const Slice slice = {rank_of(best_key, end * TILE_SIZE - 1), rank_of(best_key, first * TILE_SIZE),
                       bin.amount};
  return narrow(selector, search, slice);
}

// Vocabularies put their frequent tokens first, so many of the best share these first tiles.
TS_CONSTANT u32 CROWDED_TILES = 8;

// A cut that keeps at least `count` <= THREADS tokens, and as a rule few more. Each lane finds a
// rank that one token of its own reaches, so `count` tokens reach the count-th best of those.
TS_FUNCTION u64 cut_below(Selector selector, u32 count) {
  const Row row = selector.row;
  const u32 lane = selector.group.lane;
  u64 best = 0;
  for (u32 part = 0; part < lesser(row.tiles, u32(CROWDED_TILES)); ++part) {
    const u32 key = lane_key(row, selector.survey, part, lane);
    best = greater(best, rank_of(key, id_in(part, lane, LANE_SIZE - 1)));
  }
  for (u32 run = CROWDED_TILES * SIDE + lane; run < row.tiles * SIDE; run += THREADS) {
    best = greater(best, run_top(row, selector.survey, run));
  }
  selector.space->candidates[lane] = best;
  sync_group();
  return candidate_at(selector, THREADS, count - 1);
}

// The cut that is left after a rule is applied to the survivors of `cut`.
TS_FUNCTION u64 apply_rule(Selector selector, Rule rule, u64 cut, bool is_binned) {
  const u64 top = selector.survey.top;
  u64 last = top;
  if (rule.exponent != 0.0f) last = cut_at(least_key(key_of(top), rule.scale, rule.exponent));
  for (u32 by_count = 0; by_count < 2; ++by_count) {
    if (by_count != 0 ? rule.fewest <= 1 : rule.share == 0) continue;
    Search search = {cut, top, 0, rule.share, rule.scale, LAST_BIN};
    if (by_count != 0) {
      search.bar = rule.fewest - 1;
      search.share = 0;
      search.scale = BY_COUNT;
      if (rule.fewest <= THREADS && !is_held(selector, search)) {
        search.low = greater(cut, cut_below(selector, rule.fewest));
      }
    }
    if (is_binned) search = narrow_to_bin(selector, search);
    is_binned = false;
    last = lesser(last, select_rank(selector, search, rule.keep_ties));
  }
  return greater(cut, rule.keep_ties ? cut_at(key_of(last)) : last);
}

TS_FUNCTION u64 find_cut(Selector selector) {
  const Row row = selector.row;
  const u32 count = selector.survey.decided ? 0 : row.program[WORD_CUT_COUNT];
  u64 cut = cut_at(LOWEST_KEY);
  for (u32 index = 0; index < count; ++index) {
    cut = apply_rule(selector, rule_of(row, index), cut, index == 0 && has_histogram(row));
  }
  return cut;
}

}  // namespace tokensampler
