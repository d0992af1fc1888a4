// A group for each tile: its count or mass by distance from the top score.
#include "histogram.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
TS_GROUP_VARIABLE ts::Atomic counters[ts::HISTOGRAM_COUNTERS];
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, summaries);
TS_DEVICE ts::Histogram* all = reinterpret_cast<TS_DEVICE ts::Histogram*>(histograms);
ts::histogram_tile(group, row, survey, place.part, counters, all + row.first_tile + place.part);
