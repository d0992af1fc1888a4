// The one pass over a row that every call makes. row.h reads what it writes.
#include "row.h"

namespace tokensampler {

TS_FUNCTION void survey_tile(Group group, Row row, u32 part, TS_DEVICE u32* lane_keys,
                             TS_DEVICE u64* summaries) {
  u32 best_key = MASKED_KEY, best_id = 0, worst_key = INFINITE_KEY, nans = 0;
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u32 id = id_in(part, group.lane, step);
    const u32 bits = read_score(row.scores, id), key = rank_key(bits);
    if (is_nan(bits)) nans = STATUS_NAN;
    if (key != MASKED_KEY) worst_key = lesser(worst_key, key);
    if (key > best_key) {
      best_key = key;
      best_id = id;
    }
  }
  if (group.lane < row.lanes) {
    lane_keys[(row.first_tile + part) * row.lanes + group.lane] = best_key;
  }
  TS_DEVICE u64* summary = summaries + summary_index(row, part);
  const u64 top = group_max(group, rank_of(best_key, best_id));
  if (group.lane < row.runs) summary[RUN_TOPS + group.lane] = result_of_run(group, group.lane);
  // With NaN in the tile this key may not be the worst. It only sets the width of bins.
  const u64 notes = group_max(group, join(nans, ~worst_key));
  if (group.lane == 0) {
    summary[TILE_TOP] = top;
    summary[TILE_NOTES] = notes;
  }
}

}  // namespace tokensampler
