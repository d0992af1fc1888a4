// A row with its program, and what the survey found in it.
#include "group.h"
#include "scores.h"
#include "status.h"

namespace tokensampler {

// The words of a program, which program.py writes. Its cuts follow them, and then its XTC.
TS_CONSTANT u32 WORD_VOCAB_SIZE = 0;
TS_CONSTANT u32 WORD_GREEDY = 1;
TS_CONSTANT u32 WORD_SCALE = 2;        // for the draw
TS_CONSTANT u32 WORD_TEMPERATURE = 3;  // of that scale
TS_CONSTANT u32 WORD_BIN_SCALE = 4;    // bins for each unit of score; 0 if there is no histogram
TS_CONSTANT u32 WORD_CUT_COUNT = 5;
TS_CONSTANT u32 WORD_XTC = 6;  // where its words start; 0 if there is none
TS_CONSTANT u32 PROGRAM_WORDS = 8;

// One cut keeps the longest of three prefixes. A field is 0 where its prefix is not asked for.
struct Rule {
  float scale;
  u64 share;       // of the mass, in units of 2^-64
  float exponent;  // the least one
  u32 fewest;
  bool keep_ties;
};

TS_CONSTANT u32 RULE_WORDS = 6;

// The words of an XTC. The ids that it spares follow them, in ascending order.
TS_CONSTANT u32 XTC_COIN = 0;       // the index of its random word
TS_CONSTANT u32 XTC_CHANCE = 1;     // two words: in units of 2^-53
TS_CONSTANT u32 XTC_THRESHOLD = 3;  // two words: its log2, as a float64
TS_CONSTANT u32 XTC_FEWEST = 5;
TS_CONSTANT u32 XTC_KEEP_TIES = 6;
TS_CONSTANT u32 XTC_SPARED_COUNT = 7;
TS_CONSTANT u32 XTC_WORDS = 8;

// A tile has THREADS lanes, in SIDE runs: run r is the lanes r, r + SIDE, r + 2 * SIDE and so on.
struct Row {
  Scores scores;
  const TS_DEVICE u32* program;
  float scale;  // for the draw
  u32 tiles;
  u32 lanes, runs;  // of a tile, that have scores: fewer than usual in a short row
  u64 first_tile;   // its index in the tables that have an entry for each tile of each row
};

template <typename T>
TS_FUNCTION Row row_of(Place place, Entry<T> scores, Entry<u32> program) {
  const u32 tiles = (scores.width + TILE_SIZE - 1) / TILE_SIZE;
  const Row row = {scores_of(scores, program.values[WORD_VOCAB_SIZE]),
                   program.values,
                   float_of(program.values[WORD_SCALE]),
                   tiles,
                   lesser(scores.width, u32(THREADS)),
                   lesser(scores.width, u32(SIDE)),
                   u64(place.row) * tiles};
  return row;
}

TS_FUNCTION Rule rule_of(Row row, u32 index) {
  const TS_DEVICE u32* words = row.program + PROGRAM_WORDS + index * RULE_WORDS;
  const Rule rule = {float_of(words[0]), join(words[1], words[2]), float_of(words[3]), words[4],
                     words[5] != 0};
  return rule;
}

// For each tile the survey writes a summary of these words, and the best key of each lane.
TS_CONSTANT u32 TILE_TOP = 0;    // its best rank
TS_CONSTANT u32 TILE_NOTES = 1;  // STATUS_NAN or 0, joined to the inverse of its worst key
TS_CONSTANT u32 RUN_TOPS = 2;    // the best rank of each run

TS_FUNCTION u64 summary_index(Row row, u32 part) {
  return (row.first_tile + part) * (RUN_TOPS + row.runs);
}

struct Survey {
  const TS_DEVICE u32* lane_keys;
  const TS_DEVICE u64* summaries;
  u64 top;       // with id 0 if the row is empty
  bool decided;  // the top token is the only survivor: the row is greedy, empty or has +inf
};

// The greatest of one word of the tiles' summaries.
TS_FUNCTION u64 greatest_word(Group group, Row row, const TS_DEVICE u64* summaries, u32 word) {
  u64 greatest = 0;
  for (u32 part = group.lane; part < row.tiles; part += THREADS) {
    greatest = greater(greatest, summaries[summary_index(row, part) + word]);
  }
  return group_max(group, greatest);
}

TS_FUNCTION Survey survey_of(Group group, Row row, const TS_DEVICE u32* lane_keys,
                             const TS_DEVICE u64* summaries) {
  const u64 top = greatest_word(group, row, summaries, TILE_TOP);
  const u32 key = key_of(top);
  const Survey survey = {lane_keys + row.first_tile * row.lanes, summaries, top,
                         key == MASKED_KEY || key == INFINITE_KEY || row.program[WORD_GREEDY] != 0};
  return survey;
}

TS_FUNCTION u64 tile_top(Row row, Survey survey, u32 part) {
  return survey.summaries[summary_index(row, part) + TILE_TOP];
}

// Runs are numbered through the row.
TS_FUNCTION u64 run_top(Row row, Survey survey, u32 run) {
  if (run % SIDE >= row.runs) return 0;
  return survey.summaries[summary_index(row, run / SIDE) + RUN_TOPS + run % SIDE];
}

TS_FUNCTION u32 lane_key(Row row, Survey survey, u32 part, u32 lane) {
  if (lane >= row.lanes) return MASKED_KEY;
  return survey.lane_keys[part * row.lanes + lane];
}

// `cuts` is read only for a row that has some.
TS_FUNCTION u64 cut_of(Place place, Row row, Survey survey, const TS_DEVICE u64* cuts) {
  if (survey.decided) return survey.top;
  return row.program[WORD_CUT_COUNT] != 0 ? cuts[place.row] : cut_at(LOWEST_KEY);
}

TS_FUNCTION u32 status_of(Group group, Row row, Survey survey) {
  const u32 key = key_of(survey.top);
  return high_half(greatest_word(group, row, survey.summaries, TILE_NOTES)) |
         (key == INFINITE_KEY ? STATUS_INFINITE : 0u) | (key == MASKED_KEY ? STATUS_EMPTY : 0u);
}

}  // namespace tokensampler
