// A group for each tile: its count or mass by distance from the top score.
#include "cuts.h"

namespace ts = tokensampler;
threadgroup ts::u64 scratch[ts::SCRATCH_WORDS];
threadgroup ts::Counter tally[ts::TALLY_COUNTERS];
const ts::Place place =
    ts::place_of(thread_index_in_threadgroup, threadgroup_position_in_grid, threadgroups_per_grid);
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, tile_tops);
ts::histogram_tile(group, row, survey, place.part, tally, histograms);
