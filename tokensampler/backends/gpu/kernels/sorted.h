// The search of a list of ascending ids.
#include "integers.h"

namespace tokensampler {

// How many of the ascending `ids` are below `id`.
TS_FUNCTION u32 count_below(const TS_DEVICE u32* ids, u32 count, i64 id) {
  u32 low = 0;
  while (low < count) {
    const u32 middle = low + (count - low) / 2;
    if (i64(ids[middle]) < id) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

TS_FUNCTION bool is_listed(const TS_DEVICE u32* ids, u32 count, u32 id) {
  const u32 index = count_below(ids, count, i64(id));
  return index < count && ids[index] == id;
}

}  // namespace tokensampler
