// A group for each tile: its scores after the bitmask and the edits, as float32, and their survey.
#include "edits.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
TS_GROUP_VARIABLE ts::Atomic marks[ts::TILE_SIZE];
const ts::Group group = {place.lane, scratch};
const ts::Row row = ts::row_of(place, ts::entry_of(place, scores, scores_shape),
                               ts::entry_of(place, program, program_shape));
const ts::Editor editor = {group,
                           row,
                           ts::entry_of(place, edits, edits_shape).values,
                           ts::entry_of(place, mask, mask_shape),
                           ts::entry_of(place, recent, recent_shape),
                           ts::count_in(ts::entry_of(place, generated, generated_shape)),
                           ts::entry_of(place, forced, forced_shape).values,
                           marks};
const bool ended = ts::has_ended(ts::entry_of(place, earlier, earlier_shape).values[0]);
const ts::Findings findings = ts::write_edited(editor, place, ended, edited);
ts::write_survey(group, row, place.part, findings, lane_keys, summaries);
