// A group for each tile: its best scores.
#include "row.h"

namespace ts = tokensampler;
threadgroup ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Place place =
    ts::place_of(thread_index_in_threadgroup, threadgroup_position_in_grid, threadgroups_per_grid);
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
ts::survey_tile(group, row, place.part, lane_keys, tile_tops, tile_nans);
