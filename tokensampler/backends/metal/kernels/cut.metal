// A group for each row: the least rank that survives all its cuts.
#include "cuts.h"

namespace ts = tokensampler;
threadgroup ts::u64 scratch[ts::SCRATCH_WORDS];
threadgroup ts::Counter counters[ts::SELECTOR_COUNTERS];
threadgroup ts::u64 words[ts::SELECTOR_WORDS];
const ts::Place place =
    ts::place_of(thread_index_in_threadgroup, threadgroup_position_in_grid, threadgroups_per_grid);
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, tile_tops);
const ts::u64 cut = ts::find_cut(ts::selector_of(group, row, survey, counters, words), histograms);
if (place.lane == 0) cuts[place.row] = cut;
