// The scores that a hook or a later edit gets: float32, and -inf where cut.
#include "sorted.h"
#include "survey.h"

namespace tokensampler {

// IEEE 754 division by a positive normal number. In integers, so that denormals are right too.
TS_FUNCTION u32 quotient_of(u32 bits, u32 divisor_bits) {
  const u32 sign = bits & SIGN_BIT, magnitude = bits - sign;
  if (magnitude == 0 || magnitude == PLUS_INFINITY) return bits;
  const u32 raised = magnitude < LEAST_NORMAL ? leading_zeros(magnitude) - (31 - FRACTION_BITS) : 0;
  u32 rest = (magnitude << raised) % LEAST_NORMAL + LEAST_NORMAL;
  const u32 divisor = divisor_bits % LEAST_NORMAL + LEAST_NORMAL;
  int exponent = int((magnitude << raised) >> FRACTION_BITS) - int(raised) -
                 int(divisor_bits >> FRACTION_BITS) + EXPONENT_BIAS;
  if (rest < divisor) {
    rest *= 2;
    exponent -= 1;
  }
  if (exponent > 2 * EXPONENT_BIAS) return sign | PLUS_INFINITY;
  int digits = int(FRACTION_BITS) + 2 + lesser(exponent - 1, 0);  // the last one is to round by
  u32 quotient = 0;
  for (; digits > 0; --digits) {
    quotient = 2 * quotient + (rest >= divisor ? 1u : 0u);
    rest = 2 * (rest >= divisor ? rest - divisor : rest);
  }
  const u32 round_up = quotient & (rest != 0 ? 1u : quotient >> 1) & 1u;
  return sign | ((u32(greater(exponent - 1, 0)) << FRACTION_BITS) + (quotient >> 1) + round_up);
}

// Whether XTC drops this token.
TS_FUNCTION bool is_excluded(Row row, u64 ceiling, u64 rank) {
  if (rank <= ceiling) return false;
  const TS_DEVICE u32* words = row.program + row.program[WORD_XTC];
  return !is_listed(words + XTC_WORDS, words[XTC_SPARED_COUNT], id_of(rank));
}

// Divides as Outcome.tempered_scores does, less the top score if that would overflow. `ceilings`
// is read only for a row that has XTC.
TS_FUNCTION Findings write_kept(Place place, Row row, Survey survey, u64 cut,
                                const TS_DEVICE u64* ceilings, TS_DEVICE float* kept) {
  const u64 ceiling = row.program[WORD_XTC] != 0 ? ceilings[place.row] : survey.top;
  const u32 temperature = row.program[WORD_TEMPERATURE], top_key = key_of(survey.top);
  const bool divides =
      temperature != bits_of(1.0f) && top_key != MASKED_KEY && top_key != INFINITE_KEY;
  const bool overflows = divides && (quotient_of(bits_of(score_of(top_key)), temperature) &
                                     ~SIGN_BIT) == PLUS_INFINITY;
  TS_DEVICE u32* results =
      reinterpret_cast<TS_DEVICE u32*>(kept) + u64(place.row) * row.scores.width;
  Findings findings = no_findings();
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u32 id = id_in(place.part, place.lane, step);
    if (id >= row.scores.width) break;
    u32 bits = read_score(row.scores, id);
    const u64 rank = rank_of(rank_key(bits), id);
    if (is_masked(bits) || rank < cut || is_excluded(row, ceiling, rank)) bits = MINUS_INFINITY;
    if (overflows) bits = bits_of(float_of(bits) - score_of(top_key));
    if (divides) bits = quotient_of(bits, temperature);
    results[id] = bits;
    findings = with_score(findings, id, bits);
  }
  return findings;
}

}  // namespace tokensampler
