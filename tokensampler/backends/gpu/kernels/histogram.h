// A first cut by mass, or by a large count, has to look at the whole row, so all tiles share that
// work. Bins are equal steps down from the top score, and the last one takes the rest.
#include "bins.h"
#include "row.h"

namespace tokensampler {

TS_CONSTANT u32 LAST_BIN = THREADS - 1;

// Of one tile. sequence.py knows its size.
struct Histogram {
  u64 amounts[THREADS];
  u64 run_amounts[SIDE];   // of SIDE bins each
  u64 keys[THREADS];       // the best joined to the worst; only where the amount is not 0
  u16 starts[THREADS];     // where each bin's tokens begin in `offsets`
  u16 offsets[TILE_SIZE];  // ids less the tile's first, bin after bin, but none of the last bin
};

// A histogram spreads a cut's reading over many groups, so a row of one tile gains nothing from it.
TS_FUNCTION bool has_histogram(Row row) {
  return row.tiles > 1 && row.program[WORD_BIN_SCALE] != 0;
}

// The program's bins, or narrower ones if the row would fill less than half of them.
TS_FUNCTION float bin_scale_of(Group group, Row row, Survey survey) {
  const u32 worst_key = ~u32(greatest_word(group, row, survey.summaries, TILE_NOTES));
  const float range = score_of(key_of(survey.top)) - score_of(worst_key);
  const int magnitude = int((bits_of(range) & ~SIGN_BIT) >> FRACTION_BITS) - EXPONENT_BIAS;
  const int exponent = lesser(int(THREAD_BITS) - 1 - magnitude, int(EXPONENT_BIAS));
  return greater(float_of(row.program[WORD_BIN_SCALE]), power_of_two(exponent));
}

// Memory for `histogram_tile`: the bins, and how many tokens each has.
TS_CONSTANT u32 HISTOGRAM_COUNTERS = BIN_COUNTERS + THREADS;

TS_FUNCTION void histogram_tile(Group group, Row row, Survey survey, u32 part,
                                TS_SHARED Atomic* bins, TS_DEVICE Histogram* histogram) {
  if (survey.decided || !has_histogram(row)) return;
  TS_SHARED Atomic* counts = bins + BIN_COUNTERS;
  clear_bin(bins, group.lane);
  set_counter(counts + group.lane, 0);
  const float bin_scale = bin_scale_of(group, row, survey);  // with a barrier
  const Rule rule = rule_of(row, 0);
  const float scale = rule.share != 0 ? rule.scale : BY_COUNT;

  u32 slots[LANE_SIZE];  // each token's bin, plus THREADS times its place in that bin
  Bin rest = {0, MASKED_KEY, INFINITE_KEY};  // most tokens are here, so the lane sums them alone
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u64 rank = read_rank(row.scores, id_in(part, group.lane, step));
    const u32 key = key_of(rank);
    slots[step] = LAST_BIN;
    if (key == MASKED_KEY) continue;
    const Bin token = {amount_of(rank, survey.top, scale), key, key};
    const float depth = -exponent_of(key, key_of(survey.top), bin_scale);
    if (depth < float(LAST_BIN)) {
      add_to_bin(bins, u32(depth), token);
      slots[step] = u32(depth) + THREADS * add_to_counter(counts + u32(depth), 1);
    } else {
      rest.amount += token.amount;
      rest.best_key = greater(rest.best_key, key);
      rest.worst_key = lesser(rest.worst_key, key);
    }
  }
  if (rest.amount != 0) add_to_bin(bins, LAST_BIN, rest);
  sync_group();

  const Bin bin = read_bin(bins, group.lane);
  histogram->amounts[group.lane] = bin.amount;
  if (bin.amount != 0) histogram->keys[group.lane] = join(bin.best_key, bin.worst_key);
  group_sums(group, bin.amount);
  if (group.lane < SIDE) histogram->run_amounts[group.lane] = result_of_run(group, group.lane);

  const u32 start = u32(group_sums(group, read_counter(counts + group.lane)).before);
  histogram->starts[group.lane] = u16(start);
  set_counter(counts + group.lane, start);
  sync_group();
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    if (slots[step] == LAST_BIN) continue;
    const u32 slot = read_counter(counts + slots[step] % THREADS) + slots[step] / THREADS;
    histogram->offsets[slot] = u16(id_in(0, group.lane, step));
  }
}

}  // namespace tokensampler
