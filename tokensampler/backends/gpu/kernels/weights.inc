// A group for each tile: the weight of each token.
#include "weigh.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, summaries);
const ts::u64 cut = ts::cut_of(place, row, survey, cuts);
ts::write_weights(place, row, survey, cut, weights);
