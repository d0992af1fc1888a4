// A group for each row: the least rank that survives all its cuts.
#include "cuts.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
TS_GROUP_VARIABLE ts::Workspace space;
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, summaries);
const TS_DEVICE ts::Histogram* all = reinterpret_cast<const TS_DEVICE ts::Histogram*>(histograms);
// Without a histogram, `histograms` may be a small stand-in, so add no offset to it.
const ts::u64 first = ts::has_histogram(row) ? row.first_tile : 0;
ts::Held held = {0, 0, 0};
const ts::Selector selector = {group, row, survey, all + first, &space, &held};
const ts::u64 cut = ts::find_cut(selector);
if (place.lane == 0) cuts[place.row] = cut;
