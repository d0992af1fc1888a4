// The end of the token history, newest first.
#include "group.h"

namespace tokensampler {

TS_CONSTANT i64 NO_TOKEN = -1;

// Writes the last `width` tokens, passing over negative ids, and then NO_TOKEN.
TS_FUNCTION void recall_tokens(Group group, Entry<i64> history, u32 width, TS_DEVICE i64* recent) {
  u32 written = 0;
  for (u32 seen = 0; seen < history.width && written < width; seen += THREADS) {
    const u32 age = seen + group.lane;
    i64 token = NO_TOKEN;
    if (age < history.width) token = history.values[history.width - 1 - age];
    const Sums sums = group_sums(group, token >= 0 ? u64(1) : u64(0));
    if (token >= 0 && written + sums.before < width) recent[written + sums.before] = token;
    written += u32(sums.total);
  }
  for (u32 age = written + group.lane; age < width; age += THREADS) recent[age] = NO_TOKEN;
}

}  // namespace tokensampler
