// A group for each history: its last tokens, newest first.
#include "recall.h"

TS_GROUP_VARIABLE ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Group group = {place.lane, scratch};
ts::recall_tokens(group, ts::entry_of(place, history, history_shape), widths[0],
                  recent + ts::u64(place.row) * widths[0]);
