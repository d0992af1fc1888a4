// The repeats and breakers in the recent tokens, which recall.h has put newest first.
#include "group.h"
#include "sorted.h"

namespace tokensampler {

// DRY's breakers in lexical order. Breaker i is ids[starts[i]] up to ids[starts[i + 1]].
struct Breakers {
  u32 count;
  const TS_DEVICE u32* firsts;
  const TS_DEVICE u32* starts;
  const TS_DEVICE u32* ids;
};

TS_FUNCTION bool is_breaker(Breakers breakers, i64 token) {
  const u32 i = count_below(breakers.firsts, breakers.count, token);
  return i < breakers.count && i64(breakers.firsts[i]) == token &&
         breakers.starts[i + 1] - breakers.starts[i] == 1;
}

// The length of the longest breaker that starts at this age, or 0.
TS_FUNCTION u32 breaker_length(Breakers breakers, Entry<i64> recent, u32 age) {
  const i64 token = recent.values[age];
  u32 longest = 0;
  for (u32 i = count_below(breakers.firsts, breakers.count, token);
       i < breakers.count && i64(breakers.firsts[i]) == token; ++i) {
    const u32 start = breakers.starts[i], length = breakers.starts[i + 1] - start;
    u32 same = 0;
    while (same < length && same <= age &&
           i64(breakers.ids[start + same]) == recent.values[age - same]) {
      ++same;
    }
    if (same == length) longest = greater(longest, length);
  }
  return longest;
}

// How many tokens follow the breaker that starts last, if it starts within `reach`; at most `most`.
TS_FUNCTION u32 tokens_since_breaker(Group group, Breakers breakers, Entry<i64> recent, u32 reach,
                                     u32 most) {
  u64 newest = ~u64(0);
  for (u32 age = group.lane; age < lesser(reach, recent.width); age += THREADS) {
    const u32 length = breaker_length(breakers, recent, age);
    if (length != 0) newest = lesser(newest, join(age, age + 1 - length));
  }
  return lesser(u32(group_min(group, newest)), most);
}

// How many tokens before the one at this age equal the newest ones; at most `most`.
TS_FUNCTION u32 repeat_length(Entry<i64> recent, u32 age, u32 most) {
  most = lesser(most, recent.width - 1 - age);
  u32 length = 0;
  while (length < most && recent.values[age + 1 + length] == recent.values[length]) ++length;
  return length;
}

}  // namespace tokensampler
