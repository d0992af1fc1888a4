// A group for each row: its token and status, and a report of mass, weight and last survivor.
#include "draw.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
TS_GROUP_VARIABLE ts::u64 words[ts::DRAW_WORDS];
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, summaries);
const ts::u64 cut = ts::cut_of(place, row, survey, cuts);
const ts::Key key = ts::key_from(ts::entry_of(place, seeds, seeds_shape),
                                 ts::entry_of(place, streams, streams_shape),
                                 ts::entry_of(place, positions, positions_shape));
const ts::u32 status =
    ts::status_of(group, row, survey) | ts::entry_of(place, earlier, earlier_shape).values[0];
const ts::Drawn drawn =
    ts::draw_token(group, row, survey, cut, key, tile_masses, tile_lasts, words);
if (place.lane == 0) {
  tokens[place.row] = drawn.token;
  statuses[place.row] = ts::u8(status);
  TS_DEVICE ts::u64* report = reports + ts::PADDED_WIDTH * ts::u64(place.row);
  report[0] = drawn.mass;
  report[1] = drawn.weight;
  report[2] = ts::id_of(drawn.last);
}
