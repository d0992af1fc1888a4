// One row through the stored CDF's kernels. The arrays are: scores, CDF, seed and row, words,
// found. Scores, if any, are written to the CDF, which is then searched by the words or else by the
// seed's.

#include "core/cdf.h"
#include "pipe.h"

using namespace tokensampler;

int main() {
  return serve([](const std::vector<Array>& a) {
    const Array &scores = a[0], &cdf = a[1], &key = a[2], &bits = a[3];
    if (scores.item_size) TS_BEST(write_cdf)(scores.scores().row(0), cdf.items<uint64_t>());
    const size_t count = a[4].count();
    uint32_t* found = a[4].items<uint32_t>();
    std::vector<uint32_t> guide(guide_size(cdf.count(), count), UINT32_MAX);
    const CdfTable table = {cdf.items<uint64_t>(), cdf.count(), guide.data()};
    if (bits.item_size == 4) {
      TS_BEST(search_cdf(table, bits.items<uint32_t>(), count, found));
    } else if (bits.item_size == 8) {
      TS_BEST(search_cdf(table, bits.items<uint64_t>(), count, found));
    } else {
      const uint64_t* numbers = key.items<uint64_t>();
      TS_BEST(draw_from_cdf)(table, numbers[0], uint32_t(numbers[1]), count, found);
    }
  });
}
