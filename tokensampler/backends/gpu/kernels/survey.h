// The one pass over a row that every call makes. row.h reads what it writes. A kernel that writes
// new scores surveys them as it goes, which saves a dispatch and a read of the row.
#include "row.h"

namespace tokensampler {

// What a lane has found in its scores.
struct Findings {
  u32 best_key, best_id, worst_key;
  u32 nans;  // STATUS_NAN or 0
};

TS_FUNCTION Findings no_findings() {
  const Findings findings = {MASKED_KEY, 0, INFINITE_KEY, 0};
  return findings;
}

// Ids must come in ascending order, so that the first of equal scores is the best.
TS_FUNCTION Findings with_score(Findings findings, u32 id, u32 bits) {
  const u32 key = rank_key(bits);
  if (is_nan(bits)) findings.nans = STATUS_NAN;
  if (key != MASKED_KEY) findings.worst_key = lesser(findings.worst_key, key);
  if (key > findings.best_key) {
    findings.best_key = key;
    findings.best_id = id;
  }
  return findings;
}

TS_FUNCTION void write_survey(Group group, Row row, u32 part, Findings findings,
                              TS_DEVICE u32* lane_keys, TS_DEVICE u64* summaries) {
  if (group.lane < row.lanes) {
    lane_keys[(row.first_tile + part) * row.lanes + group.lane] = findings.best_key;
  }
  TS_DEVICE u64* summary = summaries + summary_index(row, part);
  const u64 top = group_max(group, rank_of(findings.best_key, findings.best_id));
  if (group.lane < row.runs) summary[RUN_TOPS + group.lane] = result_of_run(group, group.lane);
  // With NaN in the tile this key may not be the worst. That is harmless, as it sets only the width
  // of bins, on which no result depends.
  const u64 notes = group_max(group, join(findings.nans, ~findings.worst_key));
  if (group.lane == 0) {
    summary[TILE_TOP] = top;
    summary[TILE_NOTES] = notes;
  }
}

}  // namespace tokensampler
