// A row with its program, and the survey of it that the later kernels start from.
#include "group.h"
#include "scores.h"

namespace tokensampler {

// The words of a program, which program.py writes. Its cuts follow them.
TS_CONSTANT u32 WORD_VOCAB_SIZE = 0;
TS_CONSTANT u32 WORD_GREEDY = 1;
TS_CONSTANT u32 WORD_SCALE = 2;        // for the draw
TS_CONSTANT u32 WORD_TEMPERATURE = 3;  // of that scale
TS_CONSTANT u32 WORD_BIN_SCALE = 4;    // bins for each unit of score; 0 if there is no histogram
TS_CONSTANT u32 WORD_CUT_COUNT = 5;
TS_CONSTANT u32 PROGRAM_WORDS = 8;

// The flags of plan.Status.
TS_CONSTANT u32 STATUS_NAN = 1;
TS_CONSTANT u32 STATUS_INFINITE = 2;
TS_CONSTANT u32 STATUS_EMPTY = 4;

struct Row {
  Scores scores;
  const TS_DEVICE u32* program;
  float scale;  // for the draw
  u32 tiles;
  u32 lanes;       // that have scores: fewer than THREADS in a short row
  u64 first_tile;  // its index in the tables that have an entry for each tile of each row
};

template <typename T>
TS_FUNCTION Row row_of(Place place, Entry<T> scores, Entry<u32> program) {
  const u32 tiles = (scores.width + TILE_SIZE - 1) / TILE_SIZE;
  const Row row = {scores_of(scores, program.values[WORD_VOCAB_SIZE]),
                   program.values,
                   float_of(program.values[WORD_SCALE]),
                   tiles,
                   lesser(scores.width, u32(THREADS)),
                   u64(place.row) * tiles};
  return row;
}

// Records the best key of each lane and the best rank of the tile, and whether it holds NaN.
TS_FUNCTION void survey_tile(Group group, Row row, u32 part, TS_DEVICE u32* lane_keys,
                             TS_DEVICE u64* tile_tops, TS_DEVICE u32* tile_nans) {
  u32 best_key = MASKED_KEY, best_id = 0, nans = 0;
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u32 id = id_in(part, group.lane, step);
    const u32 bits = read_score(row.scores, id), key = rank_key(bits);
    if (is_nan(bits)) nans = STATUS_NAN;
    if (key > best_key) {
      best_key = key;
      best_id = id;
    }
  }
  const u64 index = row.first_tile + part;
  if (group.lane < row.lanes) lane_keys[index * row.lanes + group.lane] = best_key;
  const u64 top = group_max(group, rank_of(best_key, best_id));
  nans = u32(group_max(group, nans));
  if (group.lane == 0) {
    tile_tops[index] = top;
    tile_nans[index] = nans;
  }
}

struct Survey {
  const TS_DEVICE u32* lane_keys;
  const TS_DEVICE u64* tile_tops;
  u64 top;       // with id 0 if the row is empty
  bool decided;  // the top token is the only survivor: the row is greedy, empty or has +inf
};

TS_FUNCTION Survey survey_of(Group group, Row row, const TS_DEVICE u32* lane_keys,
                             const TS_DEVICE u64* tile_tops) {
  Survey survey = {lane_keys + row.first_tile * row.lanes, tile_tops + row.first_tile, 0, false};
  for (u32 part = group.lane; part < row.tiles; part += THREADS) {
    survey.top = greater(survey.top, survey.tile_tops[part]);
  }
  survey.top = group_max(group, survey.top);
  const u32 key = key_of(survey.top);
  survey.decided = key == MASKED_KEY || key == INFINITE_KEY || row.program[WORD_GREEDY] != 0;
  return survey;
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

TS_FUNCTION u32 status_of(Group group, Row row, Survey survey, const TS_DEVICE u32* tile_nans) {
  u32 nans = 0;
  for (u32 part = group.lane; part < row.tiles; part += THREADS) {
    nans |= tile_nans[row.first_tile + part];
  }
  const u32 key = key_of(survey.top);
  return u32(group_max(group, nans)) | (key == INFINITE_KEY ? STATUS_INFINITE : 0u) |
         (key == MASKED_KEY ? STATUS_EMPTY : 0u);
}

}  // namespace tokensampler
