// Many draws from one row: reference/cdf.py. The caller provides all memory.
//
// If another thread changes the input meanwhile, the results are meaningless, but every kernel ends
// in its usual time, stays within its arrays, and gives indices within the row.
#pragma once

#include <cstdint>

#include "core/isa.h"
#include "core/scores.h"

namespace tokensampler {

// A stored CDF of 1 to 2^31 - 1 categories, and room for guide_size(size, draws) entries.
struct CdfTable {
  const uint64_t* cdf;
  size_t size;
  uint32_t* guide;
};

// The guide table has up to 2^guide_bits buckets, about one for each category or draw, whichever
// are fewer. It has only one where so few draws would not repay a pass over the CDF.
inline int guide_bits(size_t size, size_t draws) {
  constexpr size_t kMostCategoriesPerDraw = 32;
  if (draws <= size / kMostCategoriesPerDraw) return 0;
  return 64 - __builtin_clzll(draws < size ? draws : size);
}

inline size_t guide_size(size_t size, size_t draws) {
  return (size_t{1} << guide_bits(size, draws)) + 1;
}

// When a category arrives in a draw without replacement.
struct Arrival {
  uint64_t time;  // the bits of a positive double, which are in its order
  uint32_t index;
};

// Arrivals are gathered until there are more than this many for each draw. Then the late ones go.
constexpr size_t kArrivalsPerDraw = 3;
constexpr size_t kMostArrivalsAtOnce = 128;

// Sorting them takes as much room again.
inline size_t arrivals_size(size_t size, size_t draws) {
  const size_t gathered = kArrivalsPerDraw * draws + kMostArrivalsAtOnce;
  return 2 * (gathered < size ? gathered : size);
}

TS_DECLARE(void write_cdf(const RowView& scores, uint64_t* cdf))

// Given a CDF that decreases somewhere, these give meaningless indices, but all within it.
TS_DECLARE(void search_cdf(const CdfTable& table, const uint32_t* bits, size_t count,
                           uint32_t* found))
TS_DECLARE(void search_cdf(const CdfTable& table, const uint64_t* bits, size_t count,
                           uint32_t* found))
TS_DECLARE(void draw_from_cdf(const CdfTable& table, uint64_t seed, uint32_t row, size_t count,
                              uint32_t* found))

// Returns the number of draws, which is less than `count` if fewer categories have weight. `memory`
// has room for arrivals_size(scores.size, count).
TS_DECLARE(size_t draw_distinct(const RowView& scores, uint64_t seed, uint32_t row, size_t count,
                                Arrival* memory, uint32_t* found))

}  // namespace tokensampler
