// A group for each row: the greatest rank that its XTC leaves.
#include "xtc.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
TS_GROUP_VARIABLE ts::Workspace space;
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, summaries);
const ts::u64 cut = ts::cut_of(place, row, survey, cuts);
const ts::Key key = ts::key_from(ts::entry_of(place, seeds, seeds_shape),
                                 ts::entry_of(place, streams, streams_shape),
                                 ts::entry_of(place, positions, positions_shape));
ts::Held held = {0, 0, 0};
const ts::Selector selector = {group, row, survey, nullptr, &space, &held};
const ts::u64 ceiling = ts::find_ceiling(selector, cut, key, tile_masses, numbers);
if (place.lane == 0) ceilings[place.row] = ceiling;
