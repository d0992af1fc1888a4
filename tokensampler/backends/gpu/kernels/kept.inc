// A group for each tile: the scores that survive. The next phase also gets their survey and status.
#include "kept.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Survey survey = ts::survey_of(group, row, lane_keys, summaries);
const ts::u64 cut = ts::cut_of(place, row, survey, cuts);
const ts::u32 status =
    ts::status_of(group, row, survey) | ts::entry_of(place, earlier, earlier_shape).values[0];
if (place.part == 0 && place.lane < ts::PADDED_WIDTH) {
  flags[ts::PADDED_WIDTH * ts::u64(place.row) + place.lane] = status;
  if (place.lane == 0) statuses[place.row] = ts::u8(status);
}
const ts::Findings findings = ts::write_kept(place, row, survey, cut, ceilings, kept);
ts::write_survey(group, row, place.part, findings, new_lane_keys, new_summaries);
