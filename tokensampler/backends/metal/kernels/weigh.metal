// A group for each tile: the mass of its survivors.
#include "draw.h"

namespace ts = tokensampler;
threadgroup ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Place place =
    ts::place_of(thread_index_in_threadgroup, threadgroup_position_in_grid, threadgroups_per_grid);
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, tile_tops);
const ts::u64 cut = ts::cut_of(place, row, survey, cuts);
ts::weigh_tile(group, row, survey, cut, place.part, tile_masses, tile_lasts);
