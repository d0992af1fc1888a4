// The search of a stored CDF, as in reference/cdf.py.
#include "integers.h"

namespace tokensampler {

// A word as a share of 2^64.
TS_FUNCTION u64 widened_word(u32 word) { return join(word, 0); }
TS_FUNCTION u64 widened_word(u64 word) { return word; }

// The first index whose value exceeds the word's share of the total, or 0 if the total is 0.
TS_FUNCTION u32 search_cdf(const TS_DEVICE u64* cdf, u32 size, u64 word) {
  const u64 total = cdf[size - 1];
  const u64 target = mulhi64(word, total);
  u32 first = 0;  // the answer is one of `length` indices from here
  for (u32 length = size; length > 1; length -= length / 2) {
    first += cdf[first + length / 2 - 1] <= target ? length / 2 : 0;
  }
  return total == 0 ? 0 : first;
}

}  // namespace tokensampler
