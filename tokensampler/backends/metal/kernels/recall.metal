// A group for each history: its last tokens, newest first.
#include "history.h"

namespace ts = tokensampler;
threadgroup ts::u64 scratch[ts::SCRATCH_WORDS];
const ts::Place place =
    ts::place_of(thread_index_in_threadgroup, threadgroup_position_in_grid, threadgroups_per_grid);
const ts::Group group = {place.lane, scratch};
ts::recall_tokens(group, ts::entry_of(place, history, history_shape), widths[0],
                  recent + ts::u64(place.row) * widths[0]);
