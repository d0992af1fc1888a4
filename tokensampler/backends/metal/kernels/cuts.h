// Top-k, top-p and min-p, as in reference/cuts.py. Each keeps a prefix of the ranking, so a chain
// of them comes to one rank.
#include "select.h"

namespace tokensampler {

// One cut keeps the longest of three prefixes. A field is 0 where its prefix is not asked for.
struct Rule {
  float scale;
  u64 share;       // of the mass, in units of 2^-64
  float exponent;  // the least one
  u32 fewest;
  bool keep_ties;
};

TS_CONSTANT u32 RULE_WORDS = 6;

TS_FUNCTION Rule rule_of(Row row, u32 index) {
  const TS_DEVICE u32* words = row.program + PROGRAM_WORDS + index * RULE_WORDS;
  const Rule rule = {float_of(words[0]), join(words[1], words[2]), float_of(words[3]), words[4],
                     words[5] != 0};
  return rule;
}

// The first cut's first round can see the whole row, so all tiles share it. Its bins are equal
// steps down from the top score, and the last one takes the rest.
TS_FUNCTION void histogram_tile(Group group, Row row, Survey survey, u32 part,
                                TS_SHARED Counter* tally, TS_DEVICE u64* histograms) {
  const float bin_scale = float_of(row.program[WORD_BIN_SCALE]);
  clear_bin(tally, group.lane);
  sync_group();
  if (!survey.decided && bin_scale != 0.0f) {
    const Rule rule = rule_of(row, 0);
    const float scale = rule.share != 0 ? rule.scale : BY_COUNT;
    for (u32 step = 0; step < LANE_SIZE; ++step) {
      const u64 rank = read_rank(row.scores, id_in(part, group.lane, step));
      if (key_of(rank) == MASKED_KEY) continue;
      const u64 amount = amount_of(rank, survey.top, scale);
      const float depth = -exponent_of(key_of(rank), key_of(survey.top), bin_scale);
      if (amount != 0) add_to_bin(tally, u32(lesser(depth, float(THREADS - 1))), amount);
    }
  }
  sync_group();
  histograms[(row.first_tile + part) * THREADS + group.lane] = read_bin(tally, group.lane);
}

// The least rank in the bins before this one: that of the last key whose depth is below `bin`.
TS_FUNCTION u64 edge_before(Selector selector, u32 bin) {
  if (bin == 0) return selector.survey.top + 1;
  if (bin == THREADS) return cut_at(LOWEST_KEY);
  const float just_below = float_of(bits_of(float(bin)) - 1);
  const float bin_scale = float_of(selector.row.program[WORD_BIN_SCALE]);
  return cut_at(least_key(key_of(selector.survey.top), bin_scale, -just_below));
}

TS_FUNCTION Slice histogram_slice(Selector selector, const TS_DEVICE u64* histograms) {
  const u32 bin = selector.group.lane;
  Slice slice = {edge_before(selector, bin + 1), edge_before(selector, bin) - 1, 0};
  for (u32 part = 0; part < selector.row.tiles; ++part) {
    slice.amount += histograms[(selector.row.first_tile + part) * THREADS + bin];
  }
  return slice;
}

// A cut that keeps at least `count` <= THREADS tokens, and as a rule few more: each lane has a
// token with its best key, so `count` tokens reach the count-th best of those keys.
TS_FUNCTION u64 cut_below(Selector selector, u32 count) {
  const u32 lane = selector.group.lane;
  u32 key = MASKED_KEY;
  for (u32 part = 0; part < selector.row.tiles; ++part) {
    key = greater(key, lane_key(selector.row, selector.survey, part, lane));
  }
  selector.candidates[lane] = rank_of(key, lane);
  sync_group();
  return cut_at(key_of(candidate_at(selector, THREADS, count - 1)));
}

// The cut that is left after a rule is applied to the survivors of `cut`.
TS_FUNCTION u64 apply_rule(Selector selector, Rule rule, u64 cut, bool has_histogram,
                           const TS_DEVICE u64* histograms) {
  const u64 top = selector.survey.top;
  u64 last = top;
  if (rule.exponent != 0.0f) last = cut_at(least_key(key_of(top), rule.scale, rule.exponent));
  for (u32 by_count = 0; by_count < 2; ++by_count) {
    if (by_count != 0 ? rule.fewest <= 1 : rule.share == 0) continue;
    Search search = {cut, top, 0, rule.share, rule.scale};
    if (by_count != 0) {
      search.bar = rule.fewest - 1;
      search.share = 0;
      search.scale = BY_COUNT;
      if (rule.fewest <= THREADS) search.low = greater(cut, cut_below(selector, rule.fewest));
    }
    if (has_histogram) search = narrow(selector, search, histogram_slice(selector, histograms));
    has_histogram = false;
    last = lesser(last, select_rank(selector, search, rule.keep_ties));
  }
  return greater(cut, rule.keep_ties ? cut_at(key_of(last)) : last);
}

// `histograms` is read only for a row that has some, which a short row never does.
TS_FUNCTION u64 find_cut(Selector selector, const TS_DEVICE u64* histograms) {
  const Row row = selector.row;
  const u32 count = selector.survey.decided ? 0 : row.program[WORD_CUT_COUNT];
  u64 cut = cut_at(LOWEST_KEY);
  for (u32 index = 0; index < count; ++index) {
    const bool has_histogram =
        index == 0 && row.program[WORD_BIN_SCALE] != 0 && row.scores.width > THREADS;
    cut = apply_rule(selector, rule_of(row, index), cut, has_histogram, histograms);
  }
  return cut;
}

}  // namespace tokensampler
