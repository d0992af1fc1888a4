// The edits, as in reference/edits.py. In each step the group marks the ids of its tile that are to
// change, and each lane then changes its own scores. All that needs float64 is done by edits.py.
#include "history.h"
#include "scores.h"
#include "status.h"

namespace tokensampler {

// A program is these words, then its steps, then their data.
TS_CONSTANT u32 EDITS_VOCAB_SIZE = 0;
TS_CONSTANT u32 EDITS_HAVE_MASK = 1;
TS_CONSTANT u32 EDITS_COUNT = 2;
TS_CONSTANT u32 EDITS_WORDS = 3;

// The kinds of step. An id's mark m, if not 0, picks amount m - 1, or the last if there are fewer.
TS_CONSTANT u32 EDIT_ALLOW = 0;      // the data is a bitmask
TS_CONSTANT u32 EDIT_LISTED = 1;     // the data is an ascending id for each amount
TS_CONSTANT u32 EDIT_COUNTED = 2;    // the mark is how often the id was seen
TS_CONSTANT u32 EDIT_SCALED = 3;     // the amounts are factors for a positive and a negative score
TS_CONSTANT u32 EDIT_REPEATED = 4;   // the mark is the length of a repeat; see `mark_repeats`
TS_CONSTANT u32 EDIT_NGRAMS = 5;     // the data is n
TS_CONSTANT u32 EDIT_SEQUENCES = 6;  // see `mark_completions`

struct Edit {
  u32 kind, window;
  bool spares_prompt;
  Entry<u32> amounts, data;
};

TS_CONSTANT u32 EDIT_WORDS = 7;

TS_FUNCTION Edit edit_of(const TS_DEVICE u32* program, u32 index) {
  const TS_DEVICE u32* words = program + EDITS_WORDS + index * EDIT_WORDS;
  const Edit edit = {words[0],
                     words[1],
                     words[2] != 0,
                     {program + words[3], words[4]},
                     {program + words[5], words[6]}};
  return edit;
}

TS_FUNCTION bool allows(Entry<u32> bitmask, u32 id) {
  return id / 32 < bitmask.width && (bitmask.values[id / 32] >> id % 32 & 1u) != 0;
}

TS_FUNCTION bool is_in_tile(i64 token, u32 part) {
  return token >= 0 && token >> TILE_BITS == i64(part);
}

TS_FUNCTION TS_SHARED Atomic* mark_of(TS_SHARED Atomic* marks, i64 token) {
  return marks + u32(token) % TILE_SIZE;
}

TS_FUNCTION void mark_listed(Group group, u32 part, Entry<u32> ids, TS_SHARED Atomic* marks) {
  for (u32 i = count_below(ids.values, ids.width, i64(part * TILE_SIZE)) + group.lane;
       i < ids.width && is_in_tile(i64(ids.values[i]), part); i += THREADS) {
    set_counter(mark_of(marks, i64(ids.values[i])), i + 1);
  }
}

TS_FUNCTION void mark_seen(Group group, u32 part, Entry<i64> recent, TS_SHARED Atomic* marks) {
  for (u32 age = group.lane; age < recent.width; age += THREADS) {
    const i64 token = recent.values[age];
    if (is_in_tile(token, part)) add_to_counter(mark_of(marks, token), 1);
  }
}

// The data is the allowed length, the longest breaker's length, and the breakers. The amounts end
// where they stop growing, so no repeat is followed further than that.
TS_FUNCTION void mark_repeats(Group group, u32 part, Entry<i64> recent, Edit edit,
                              TS_SHARED Atomic* marks) {
  const TS_DEVICE u32* data = edit.data.values;
  const u32 allowed = data[0], count = data[2], longest = allowed + edit.amounts.width - 1;
  const Breakers breakers = {count, data + 3, data + 3 + count, data + 4 + 2 * count};
  const u32 most = tokens_since_breaker(group, breakers, recent, longest + data[1], longest);
  for (u32 age = group.lane; age < recent.width; age += THREADS) {
    const i64 token = recent.values[age];
    if (!is_in_tile(token, part)) continue;
    const u32 length = repeat_length(recent, age, most);
    if (length >= allowed && !is_breaker(breakers, token)) {
      raise_counter(mark_of(marks, token), length - allowed + 1);
    }
  }
}

TS_FUNCTION void mark_ngrams(Group group, u32 part, Entry<i64> recent, u32 n,
                             TS_SHARED Atomic* marks) {
  for (u32 age = group.lane; age < recent.width; age += THREADS) {
    const i64 token = recent.values[age];
    if (is_in_tile(token, part) && repeat_length(recent, age, n - 1) == n - 1) {
      raise_counter(mark_of(marks, token), 1);
    }
  }
}

// The data is the number of sequences, where in the data each starts and the last one ends, and
// their ids. Each is newest first, so it starts with the id that would complete it.
TS_FUNCTION void mark_completions(Group group, u32 part, Entry<i64> recent,
                                  const TS_DEVICE u32* data, TS_SHARED Atomic* marks) {
  for (u32 i = group.lane; i < data[0]; i += THREADS) {
    const TS_DEVICE u32* ids = data + data[1 + i];
    const u32 context = data[2 + i] - data[1 + i] - 1;
    if (!is_in_tile(i64(ids[0]), part) || context > recent.width) continue;
    u32 same = 0;
    while (same < context && i64(ids[1 + same]) == recent.values[same]) ++same;
    if (same == context) raise_counter(mark_of(marks, i64(ids[0])), 1);
  }
}

TS_FUNCTION u32 flushed(u32 bits) { return (bits & ~SIGN_BIT) < LEAST_NORMAL ? 0u : bits; }

TS_FUNCTION u32 edited_score(Edit edit, u32 bits, u32 mark) {
  bits = flushed(bits);
  if (edit.kind == EDIT_SCALED) {
    return flushed(bits_of(float_of(bits) * float_of(edit.amounts.values[bits / SIGN_BIT])));
  }
  const u32 amount = edit.amounts.values[lesser(mark, edit.amounts.width) - 1];
  if (amount == MINUS_INFINITY) return amount;
  return flushed(bits_of(float_of(bits) + float_of(amount)));
}

// NaN is left as it is, for the survey to flag. So is a row that has `ended` in an earlier phase.
// `marks` has TILE_SIZE counters.
TS_FUNCTION void edit_tile(Group group, Place place, Scores scores, const TS_DEVICE u32* program,
                           Entry<u32> mask, Entry<i64> recent, u64 generated, bool ended,
                           TS_SHARED Atomic* marks, TS_DEVICE float* edited) {
  const bool has_mask = program[EDITS_HAVE_MASK] != 0;
  const u32 count = ended ? 0 : program[EDITS_COUNT];
  u32 own[LANE_SIZE];
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u32 id = id_in(place.part, place.lane, step);
    own[step] = read_score(scores, id);
    if (has_mask && !is_nan(own[step]) && !allows(mask, id)) {
      own[step] = MINUS_INFINITY;
    }
  }
  for (u32 index = 0; index < count; ++index) {
    const Edit edit = edit_of(program, index);
    const u32 reach = edit.spares_prompt ? u32(lesser(u64(edit.window), generated)) : edit.window;
    const Entry<i64> window = {recent.values, lesser(recent.width, reach)};
    for (u32 i = place.lane; i < TILE_SIZE; i += THREADS) set_counter(marks + i, 0);
    sync_group();
    if (edit.kind == EDIT_LISTED) mark_listed(group, place.part, edit.data, marks);
    if (edit.kind == EDIT_COUNTED || edit.kind == EDIT_SCALED)
      mark_seen(group, place.part, window, marks);
    if (edit.kind == EDIT_REPEATED) mark_repeats(group, place.part, window, edit, marks);
    if (edit.kind == EDIT_NGRAMS)
      mark_ngrams(group, place.part, window, edit.data.values[0], marks);
    if (edit.kind == EDIT_SEQUENCES)
      mark_completions(group, place.part, window, edit.data.values, marks);
    sync_group();
    for (u32 step = 0; step < LANE_SIZE; ++step) {
      if (is_masked(own[step])) continue;
      const u32 id = id_in(place.part, place.lane, step);
      const u32 mark = read_counter(marks + id % TILE_SIZE);
      if (mark != 0) own[step] = edited_score(edit, own[step], mark);
      if (edit.kind == EDIT_ALLOW && !allows(edit.data, id)) own[step] = MINUS_INFINITY;
    }
  }
  TS_DEVICE u32* results = reinterpret_cast<TS_DEVICE u32*>(edited) + u64(place.row) * scores.width;
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u32 id = id_in(place.part, place.lane, step);
    if (id < scores.width) results[id] = own[step];
  }
}

}  // namespace tokensampler
