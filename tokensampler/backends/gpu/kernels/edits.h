// The edits, as in reference/edits.py and reference/controls.py. In each step the group marks the
// ids of its tile that are to change, and each lane then changes its own scores. All that needs
// float64 is done by edits.py.
#include "history.h"
#include "survey.h"

namespace tokensampler {

// The edits of a row are these words, then its steps, then their data.
TS_CONSTANT u32 EDITS_HAVE_MASK = 0;
TS_CONSTANT u32 EDITS_COUNT = 1;
TS_CONSTANT u32 EDITS_WORDS = 2;

// The kinds of step. An id's mark m, if not 0, picks amount m - 1, or the last if there are fewer.
TS_CONSTANT u32 EDIT_ALLOW = 0;      // the data is a bitmask
TS_CONSTANT u32 EDIT_LISTED = 1;     // the data is an ascending id for each amount
TS_CONSTANT u32 EDIT_COUNTED = 2;    // the mark is how often the id was seen
TS_CONSTANT u32 EDIT_SCALED = 3;     // the amounts are factors for a positive and a negative score
TS_CONSTANT u32 EDIT_REPEATED = 4;   // the mark is the length of a repeat; see `mark_repeats`
TS_CONSTANT u32 EDIT_NGRAMS = 5;     // the data is n
TS_CONSTANT u32 EDIT_SEQUENCES = 6;  // see `mark_completions`
TS_CONSTANT u32 EDIT_MINIMUM = 7;    // the data is the ascending end ids; see `waivers`
TS_CONSTANT u32 EDIT_FORCED = 8;     // the data is which of the row's forced ids it takes

struct Edit {
  u32 kind, window;
  bool spares_prompt;
  u64 length;  // of the generated text: a minimum holds below it, and an id is forced from it on
  Entry<u32> amounts, data;
};

TS_CONSTANT u32 EDIT_WORDS = 9;

// All that a group needs to edit any tile of its row.
struct Editor {
  Group group;
  Row row;
  const TS_DEVICE u32* words;
  Entry<u32> mask;
  Entry<i64> recent;
  u64 generated;
  const TS_DEVICE i64* forced;  // for each thinking budget an id, or -1
  TS_SHARED Atomic* marks;      // TILE_SIZE counters
};

TS_FUNCTION Edit edit_of(Editor editor, u32 index) {
  const TS_DEVICE u32* words = editor.words + EDITS_WORDS + index * EDIT_WORDS;
  const Edit edit = {words[0],
                     words[1],
                     words[2] != 0,
                     join(words[3], words[4]),
                     {editor.words + words[5], words[6]},
                     {editor.words + words[7], words[8]}};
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

TS_FUNCTION bool mask_allows(Editor editor, u32 id) {
  return editor.words[EDITS_HAVE_MASK] == 0 || allows(editor.mask, id);
}

// Leaves the step's id alone in the row, if the row has it and the mask allows it.
TS_FUNCTION void force(Editor editor, Edit edit, u32 part, TS_OWN u32* own) {
  const i64 token = editor.forced[edit.data.values[0]];
  if (editor.generated < edit.length || token < 0 || token >= i64(editor.row.scores.size) ||
      !mask_allows(editor, u32(token))) {
    return;
  }
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    own[step] = id_in(part, editor.group.lane, step) == u32(token) ? 0u : u32(MINUS_INFINITY);
  }
}

TS_FUNCTION void mark_and_change(Editor editor, Edit edit, u32 part, TS_OWN u32* own) {
  const Group group = editor.group;
  TS_SHARED Atomic* marks = editor.marks;
  const u32 reach =
      edit.spares_prompt ? u32(lesser(u64(edit.window), editor.generated)) : edit.window;
  const Entry<i64> window = {editor.recent.values, lesser(editor.recent.width, reach)};
  for (u32 i = group.lane; i < TILE_SIZE; i += THREADS) set_counter(marks + i, 0);
  sync_group();
  if (edit.kind == EDIT_LISTED || edit.kind == EDIT_MINIMUM)
    mark_listed(group, part, edit.data, marks);
  if (edit.kind == EDIT_COUNTED || edit.kind == EDIT_SCALED) mark_seen(group, part, window, marks);
  if (edit.kind == EDIT_REPEATED) mark_repeats(group, part, window, edit, marks);
  if (edit.kind == EDIT_NGRAMS) mark_ngrams(group, part, window, edit.data.values[0], marks);
  if (edit.kind == EDIT_SEQUENCES) mark_completions(group, part, window, edit.data.values, marks);
  sync_group();
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    if (is_masked(own[step])) continue;
    const u32 id = id_in(part, group.lane, step);
    const u32 mark = read_counter(marks + id % TILE_SIZE);
    if (mark != 0) own[step] = edited_score(edit, own[step], mark);
    if (edit.kind == EDIT_ALLOW && !allows(edit.data, id)) own[step] = MINUS_INFINITY;
  }
}

// Puts the lane's scores of a tile in `own`, after the mask and the first `count` steps. The n-th
// minimum bans nothing if bit n of `waived` is set. Returns STATUS_NAN if it masked a NaN, or 0.
TS_FUNCTION u32 edit_lane(Editor editor, u32 part, u32 count, u32 waived, TS_OWN u32* own) {
  u32 nans = 0;
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u32 id = id_in(part, editor.group.lane, step);
    own[step] = read_score(editor.row.scores, id);
    if (is_nan(own[step])) nans = STATUS_NAN;
    if (is_nan(own[step]) || !mask_allows(editor, id)) own[step] = MINUS_INFINITY;
  }
  for (u32 index = 0; index < count; ++index) {
    const Edit edit = edit_of(editor, index);
    if (edit.kind == EDIT_MINIMUM) {
      const bool is_waived = (waived & 1u) != 0;
      waived >>= 1;
      if (is_waived) continue;
    }
    if (edit.kind == EDIT_FORCED) {
      force(editor, edit, part, own);
    } else {
      mark_and_change(editor, edit, part, own);
    }
  }
  return nans;
}

// Whether the steps before a minimum leave the row any token besides its end ids. The search starts
// in the group's own tile, which nearly always has one.
TS_FUNCTION bool leaves_another(Editor editor, u32 own_part, u32 index, u32 waived) {
  const Entry<u32> ends = edit_of(editor, index).data;
  for (u32 turn = 0; turn < editor.row.tiles; ++turn) {
    const u32 part = (own_part + turn) % editor.row.tiles;
    u32 own[LANE_SIZE];
    edit_lane(editor, part, index, waived, own);
    bool found = false;
    for (u32 step = 0; step < LANE_SIZE && !found; ++step) {
      found = !is_masked(own[step]) &&
              !is_listed(ends.values, ends.width, id_in(part, editor.group.lane, step));
    }
    if (group_max(editor.group, found ? u64(1) : u64(0)) != 0) return true;
  }
  return false;
}

// A bit for each minimum that bans nothing, because it has been met or nothing else is left. Only a
// tile with an end id is changed by any of them, so no other tile searches the row.
TS_FUNCTION u32 waivers(Editor editor, u32 part, u32 count) {
  bool has_an_end = false;
  for (u32 index = 0; index < count; ++index) {
    const Edit edit = edit_of(editor, index);
    if (edit.kind != EDIT_MINIMUM) continue;
    const u32 first = count_below(edit.data.values, edit.data.width, i64(part * TILE_SIZE));
    if (first < edit.data.width && is_in_tile(i64(edit.data.values[first]), part))
      has_an_end = true;
  }
  if (!has_an_end) return ~0u;
  u32 waived = 0, bit = 1;
  for (u32 index = 0; index < count; ++index) {
    const Edit edit = edit_of(editor, index);
    if (edit.kind != EDIT_MINIMUM) continue;
    if (editor.generated >= edit.length || !leaves_another(editor, part, index, waived)) {
      waived |= bit;
    }
    bit <<= 1;
  }
  return waived;
}

// A row that has `ended` in an earlier phase is left as it is.
TS_FUNCTION Findings write_edited(Editor editor, Place place, bool ended, TS_DEVICE float* edited) {
  const u32 count = ended ? 0 : editor.words[EDITS_COUNT], width = editor.row.scores.width;
  u32 own[LANE_SIZE];
  Findings findings = no_findings();
  findings.nans = edit_lane(editor, place.part, count, waivers(editor, place.part, count), own);
  TS_DEVICE u32* results = reinterpret_cast<TS_DEVICE u32*>(edited) + u64(place.row) * width;
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u32 id = id_in(place.part, place.lane, step);
    if (id < width) results[id] = own[step];
    findings = with_score(findings, id, own[step]);
  }
  return findings;
}

}  // namespace tokensampler
