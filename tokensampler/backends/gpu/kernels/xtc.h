// XTC, as in reference/cuts.py. It drops a prefix of the ranking, so it comes to a ceiling: the
// greatest rank that stays. kept.h applies that, and the next phase finds the new top token.
#include "float64.h"
#include "philox.h"
#include "select.h"

namespace tokensampler {

// The least exponent of a token that reaches the threshold.
TS_FUNCTION float threshold_exponent(u64 log2_threshold, u64 mass, const TS_DEVICE u64* numbers) {
  const Float64 log2_mass = logarithm(float64_of(mass, -WEIGHT_BITS, false), numbers);
  return to_float32(
      plus(plus(from_bits(log2_threshold), log2_mass), from_bits(numbers[NUMBER_LOG2_SLACK])));
}

TS_FUNCTION u64 find_ceiling(Selector selector, u64 cut, Key key, const TS_DEVICE u64* tile_masses,
                             const TS_DEVICE u64* numbers) {
  const Row row = selector.row;
  const u64 top = selector.survey.top;
  if (selector.survey.decided || row.program[WORD_XTC] == 0) return top;
  const TS_DEVICE u32* words = row.program + row.program[WORD_XTC];
  const u64 coin = random_word(key, words[XTC_COIN]) >> (64 - FLOAT64_DIGITS);
  if (coin >= join(words[XTC_CHANCE], words[XTC_CHANCE + 1])) return top;

  u64 mass = 0;
  for (u32 part = selector.group.lane; part < row.tiles; part += THREADS) {
    mass += tile_masses[row.first_tile + part];
  }
  const float exponent = threshold_exponent(join(words[XTC_THRESHOLD], words[XTC_THRESHOLD + 1]),
                                            group_sums(selector.group, mass).total, numbers);
  if (exponent > 0.0f) return top;

  // A share of 1 - 2^-64 of a count rounds down to one less than the count. So this search finds
  // the last token of the range, with no pass to count them first.
  const u64 low = greater(cut, cut_at(least_key(key_of(top), row.scale, exponent)));
  const Search reaching = {low, top, 0, ~u64(0), BY_COUNT, LAST_BIN};
  u64 ceiling = select_rank(selector, reaching, words[XTC_KEEP_TIES] != 0);
  if (words[XTC_KEEP_TIES] != 0) ceiling = rank_of(key_of(ceiling), 0);
  if (words[XTC_FEWEST] > 1) {
    const Search left = {cut, ceiling, 0, 0, BY_COUNT, LAST_BIN};
    const u64 count = group_sums(selector.group, slice_of(selector, left).amount).total;
    if (count < words[XTC_FEWEST]) return top;
  }
  return ceiling;
}

}  // namespace tokensampler
