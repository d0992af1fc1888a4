// A group for each tile: the scores that survive, and the row's status.
#include "kept.h"

namespace ts = tokensampler;
threadgroup ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Place place =
    ts::place_of(thread_index_in_threadgroup, threadgroup_position_in_grid, threadgroups_per_grid);
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, tile_tops);
const ts::u64 cut = ts::cut_of(place, row, survey, cuts);
const ts::u32 status = ts::status_of(group, row, survey, tile_nans);
if (place.part == 0 && place.lane == 0) statuses[place.row] = uint8_t(status);
ts::write_kept(place, row, survey, cut, kept);
