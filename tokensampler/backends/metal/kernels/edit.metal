// A group for each tile: its scores after the bitmask and the edits, as float32.
#include "edits.h"

namespace ts = tokensampler;
threadgroup ts::u64 scratch[ts::SCRATCH_WORDS];
threadgroup ts::Counter marks[ts::TILE_SIZE];
const ts::Place place =
    ts::place_of(thread_index_in_threadgroup, threadgroup_position_in_grid, threadgroups_per_grid);
const ts::Group group = {place.lane, scratch};
const device ts::u32* words = ts::entry_of(place, program, program_shape).values;
const ts::Scores row =
    ts::scores_of(ts::entry_of(place, scores, scores_shape), words[ts::EDITS_VOCAB_SIZE]);
ts::edit_tile(group, place, row, words, ts::entry_of(place, mask, mask_shape),
              ts::entry_of(place, recent, recent_shape), marks, edited);
