// One row through the stored CDF's kernels. The arrays are: scores, CDF, seed and row, words,
// found, and rival rows. Scores, if any, are written to the CDF, which is then searched by the
// words or else by the seed's. Without a CDF the draws are without replacement, and the places in
// `found` for which no category is left stay as they are.
//
// With rival rows, the call is repeated while they are copied over the scores, or over the CDF if
// there are none. Each place in `found` then gets the greatest index that it ever held.

#include <algorithm>

#include "core/cdf.h"
#include "pipe.h"
#include "writer.h"

using namespace tokensampler;

namespace {

void run(const std::vector<Array>& a, uint32_t* found) {
  const Array &scores = a[0], &cdf = a[1], &key = a[2], &bits = a[3];
  const size_t count = a[4].count();
  const uint64_t* numbers = key.items<uint64_t>();
  if (!cdf.item_size) {
    std::vector<Arrival> memory(arrivals_size(scores.count(), count));
    TS_BEST(draw_distinct)(scores.scores().row(0), numbers[0], uint32_t(numbers[1]), count,
                           memory.data(), found);
    return;
  }
  if (scores.item_size) TS_BEST(write_cdf)(scores.scores().row(0), cdf.items<uint64_t>());
  std::vector<uint32_t> guide(guide_size(cdf.count(), count), UINT32_MAX);
  const CdfTable table = {cdf.items<uint64_t>(), cdf.count(), guide.data()};
  if (bits.item_size == 4) {
    TS_BEST(search_cdf(table, bits.items<uint32_t>(), count, found));
  } else if (bits.item_size == 8) {
    TS_BEST(search_cdf(table, bits.items<uint64_t>(), count, found));
  } else {
    TS_BEST(draw_from_cdf)(table, numbers[0], uint32_t(numbers[1]), count, found);
  }
}

void run_beside_a_writer(const std::vector<Array>& a) {
  std::vector<uint32_t> found(a[4].count());
  uint32_t* greatest = a[4].items<uint32_t>();
  const Writer writer({{a[0].item_size ? a[0] : a[1], a[5]}}, 1000);
  while (!writer.is_done()) {
    run(a, found.data());
    for (size_t i = 0; i < found.size(); ++i) greatest[i] = std::max(greatest[i], found[i]);
  }
}

}  // namespace

int main() {
  return serve([](const std::vector<Array>& a) {
    a.size() > 5 ? run_beside_a_writer(a) : run(a, a[4].items<uint32_t>());
  });
}
