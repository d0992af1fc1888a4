// What the lanes of a group work out together. Every lane must make each of these calls.
#include "integers.h"

namespace tokensampler {

// Values are combined in SIDE runs of SIDE. No SIMD-group operation is used: some GPUs have none.
TS_CONSTANT u32 SIDE = 1u << (THREAD_BITS / 2);
TS_CONSTANT u32 SCRATCH_WORDS = THREADS + SIDE;

// A call ends by reading only its lane's own word and the last SIDE, which the next call writes
// after its first barrier. So calls can follow one another with no barrier between them.
struct Group {
  u32 lane;
  TS_SHARED u64* scratch;
};

TS_FUNCTION u64 group_max(Group group, u64 value) {
  group.scratch[group.lane] = value;
  sync_group();
  if (group.lane < SIDE) {
    for (u32 i = group.lane; i < THREADS; i += SIDE) value = greater(value, group.scratch[i]);
    group.scratch[THREADS + group.lane] = value;
  }
  sync_group();
  for (u32 run = 0; run < SIDE; ++run) value = greater(value, group.scratch[THREADS + run]);
  return value;
}

TS_FUNCTION u64 group_min(Group group, u64 value) { return ~group_max(group, ~value); }

struct Sums {
  u64 before;  // of the lanes before this one
  u64 total;
};

TS_FUNCTION Sums group_sums(Group group, u64 value) {
  group.scratch[group.lane] = value;
  sync_group();
  if (group.lane < SIDE) {
    u64 sum = 0;
    for (u32 i = group.lane * SIDE; i < (group.lane + 1) * SIDE; ++i) {
      const u64 next = group.scratch[i];
      group.scratch[i] = sum;
      sum += next;
    }
    group.scratch[THREADS + group.lane] = sum;
  }
  sync_group();
  Sums sums = {group.scratch[group.lane], 0};
  for (u32 run = 0; run < SIDE; ++run) {
    if (run == group.lane / SIDE) sums.before += sums.total;
    sums.total += group.scratch[THREADS + run];
  }
  return sums;
}

// What the last call found for one run: the greatest value of the lanes run, run + SIDE and so on
// after `group_max`, and the sum of the SIDE lanes from run * SIDE on after `group_sums`.
TS_FUNCTION u64 result_of_run(Group group, u32 run) { return group.scratch[THREADS + run]; }

}  // namespace tokensampler
