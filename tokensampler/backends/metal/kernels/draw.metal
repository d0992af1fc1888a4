// A group for each row: its token and status, and a report of mass, weight and last survivor.
#include "draw.h"

namespace ts = tokensampler;
threadgroup ts::u64 scratch[ts::SCRATCH_WORDS];
threadgroup ts::u64 words[ts::DRAW_WORDS];
const ts::Place place =
    ts::place_of(thread_index_in_threadgroup, threadgroup_position_in_grid, threadgroups_per_grid);
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, tile_tops);
const ts::u64 cut = ts::cut_of(place, row, survey, cuts);
const ts::Key key = {ts::entry_of(place, seeds, seeds_shape).values[0],
                     ts::u32(ts::entry_of(place, streams, streams_shape).values[0]),
                     ts::entry_of(place, positions, positions_shape).values[0]};
const ts::u32 status = ts::status_of(group, row, survey, tile_nans);
const ts::Drawn drawn =
    ts::draw_token(group, row, survey, cut, key, tile_masses, tile_lasts, words);
if (place.lane == 0) {
  tokens[place.row] = drawn.token;
  statuses[place.row] = uint8_t(status);
  device ts::u64* report = reports + 3 * ts::u64(place.row);
  report[0] = drawn.mass;
  report[1] = drawn.weight;
  report[2] = ts::id_of(drawn.last);
}
