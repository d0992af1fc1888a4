// A group for each tile: its best scores.
#include "survey.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
ts::Findings findings = ts::no_findings();
for (ts::u32 step = 0; step < ts::LANE_SIZE; ++step) {
  const ts::u32 id = ts::id_in(place.part, place.lane, step);
  findings = ts::with_score(findings, id, ts::read_score(row.scores, id));
}
ts::write_survey(group, row, place.part, findings, lane_keys, summaries);
