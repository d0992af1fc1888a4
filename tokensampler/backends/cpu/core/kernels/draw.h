// From weights to a token: reference/draw.py, with sums taken only when bounds cannot decide.
#pragma once

#include "core/kernels/philox.h"
#include "core/kernels/workspace.h"

namespace tokensampler::TS_ISA {

inline int highest_bit(uint64_t value) { return 63 - __builtin_clzll(value); }

inline bool goes_left(uint64_t word, Mass left, Mass right) {
  return mulhi(word, left + right) < left;
}

// The eager draw among the row's indices from `first`, a block's start, up to `end`.
inline int32_t draw_exactly(Workspace& work, size_t first, size_t end, Key key) {
  Row& row = work.row;
  const Scale scale = row.scale();
  Mass* const cdf = work.cdf.reserve(end - first);  // cdf[i] is the mass before index first + i
  Mass total = cdf[0] = 0;
  for (size_t start = first; start < end; start += kBlock) {
    const float* scores = row.read(start / kBlock);
    const size_t count = row.length(start / kBlock);
    float weights[kBlock];
    scale.weigh(scores, count, weights);
    for (size_t i = 0; i < count; ++i) cdf[start - first + i + 1] = total += int64_t(weights[i]);
  }

  // Bits on which all remaining ids agree need no word: the other half has no mass.
  size_t low = first, high = end;
  while (high - low > 1) {
    const int bit = highest_bit(row.id(low) ^ row.id(high - 1));
    const size_t middle = row.first_index_from(row.id(high - 1) >> bit << bit, low, high);
    const Mass left = cdf[middle - first] - cdf[low - first];
    const Mass right = cdf[high - first] - cdf[middle - first];
    (goes_left(key.word(bit), left, right) ? high : low) = middle;
  }
  return row.id(low);
}

// With u = word / 2^64, the exact rule is: left if u * right < (1 - u) * left.
// The blocks on each side of the middle are measured in that side's ledger.
inline bool bounds_go_left(Ledger& lefts, Ledger& rights, size_t low, size_t middle, size_t high,
                           uint64_t word) {
  constexpr double kSafe = Ledger::kSafe;
  constexpr double kOfLead = 0.75;  // narrow the gap a little further than would just do
  const double u = double(word) * 0x1p-64, v = (double(~word) + 1) * 0x1p-64;
  Bounds left = lefts.bounds(low, middle), right = rights.bounds(middle, high);
  for (;;) {
    if (u * right.upper() * kSafe < v * left.lower) return true;
    if (u * right.lower >= v * left.upper() * kSafe) return false;
    const double lead = v * left.lower - u * right.lower;
    if (std::abs(lead) <= Ledger::kTooClose * (v * left.lower + u * right.lower)) {
      return goes_left(word, lefts.exact(low, middle), rights.exact(middle, high));
    }
    // Only the side that trails can overturn the lead, so only its gap has to shrink.
    if (lead > 0) {
      rights.tighten(middle, high, kOfLead * lead / u);
      right = rights.bounds(middle, high);
    } else {
      lefts.tighten(low, middle, kOfLead * -lead / v);
      left = lefts.bounds(low, middle);
    }
  }
}

inline int32_t draw(Workspace& work, Key key) {
  Row& row = work.row;
  if (row.size() == 1) return row.id(0);
  if (row.is_list() || row.blocks() == 1) return draw_exactly(work, 0, row.size(), key);
  work.ledger.open(row, row.scale());
  size_t low = 0, high = row.blocks();
  while (high - low > 1) {
    const int bit = highest_bit(low ^ (high - 1));
    const size_t middle = low + (size_t{1} << bit);
    const uint64_t word = key.word(bit + kBlockBits);
    (bounds_go_left(work.ledger, work.ledger, low, middle, high, word) ? high : low) = middle;
  }
  return draw_exactly(work, low * kBlock, low * kBlock + row.length(low), key);
}

}  // namespace tokensampler::TS_ISA
