// A group for each tile: its best scores.
#include "survey.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
ts::survey_tile(group, row, place.part, lane_keys, summaries);
