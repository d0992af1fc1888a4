// THREADS bins in a group's memory, each with a 64-bit sum and the best and worst key put in it.
#include "weights.h"

namespace tokensampler {

TS_CONSTANT float BY_COUNT = 0.0f;  // in place of a scale

// What a token adds to a bin.
TS_FUNCTION u64 amount_of(u64 rank, u64 top, float scale) {
  return scale == BY_COUNT ? u64(1) : weight_of(rank, top, scale);
}

struct Bin {
  u64 amount;
  u32 best_key, worst_key;
};

// Each part is THREADS counters of 32 bits, since Metal has no wider atomics.
TS_CONSTANT u32 LOW_HALVES = 0;
TS_CONSTANT u32 HIGH_HALVES = THREADS;
TS_CONSTANT u32 BEST_KEYS = 2 * THREADS;
TS_CONSTANT u32 INVERTED_WORST_KEYS = 3 * THREADS;
TS_CONSTANT u32 BIN_COUNTERS = 4 * THREADS;

TS_FUNCTION void clear_bin(TS_SHARED Atomic* bins, u32 index) {
  for (u32 i = index; i < BIN_COUNTERS; i += THREADS) set_counter(bins + i, 0);
}

TS_FUNCTION void add_to_bin(TS_SHARED Atomic* bins, u32 index, Bin more) {
  const u32 low = u32(more.amount);
  const u32 sum = add_to_counter(bins + LOW_HALVES + index, low) + low;
  const u32 high = high_half(more.amount) + (sum < low ? 1u : 0u);
  if (high != 0) add_to_counter(bins + HIGH_HALVES + index, high);
  raise_counter(bins + BEST_KEYS + index, more.best_key);
  raise_counter(bins + INVERTED_WORST_KEYS + index, ~more.worst_key);
}

TS_FUNCTION Bin read_bin(TS_SHARED Atomic* bins, u32 index) {
  const Bin bin = {
      join(read_counter(bins + HIGH_HALVES + index), read_counter(bins + LOW_HALVES + index)),
      read_counter(bins + BEST_KEYS + index), ~read_counter(bins + INVERTED_WORST_KEYS + index)};
  return bin;
}

}  // namespace tokensampler
