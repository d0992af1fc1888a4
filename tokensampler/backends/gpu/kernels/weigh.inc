// A group for each tile: the mass of its survivors.
#include "weigh.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, summaries);
const ts::u64 cut = ts::cut_of(place, row, survey, cuts);
ts::weigh_tile(group, row, survey, cut, place.part, tile_masses, tile_lasts);
