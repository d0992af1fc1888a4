// A group for each tile: its scores after the bitmask and the edits, as float32.
#include "edits.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
TS_GROUP_VARIABLE ts::Atomic marks[ts::TILE_SIZE];
const ts::Group group = {place.lane, scratch};
const TS_DEVICE ts::u32* words = ts::entry_of(place, program, program_shape).values;
const ts::Scores row =
    ts::scores_of(ts::entry_of(place, scores, scores_shape), words[ts::EDITS_VOCAB_SIZE]);
const bool ended = ts::has_ended(ts::entry_of(place, earlier, earlier_shape).values[0]);
const ts::u64 count = ts::position_in(ts::entry_of(place, generated, generated_shape));
ts::edit_tile(group, place, row, words, ts::entry_of(place, mask, mask_shape),
              ts::entry_of(place, recent, recent_shape), count, ended, marks, edited);
