// One thread for each word of a table [rows, count]. The grid may be smaller than the table.
#include "search.h"

const ts::u64 rows = sizes[0], size = sizes[1], count = sizes[2], stride = sizes[3];
for (ts::u64 i = place.part * ts::THREADS + place.lane; i < rows * count; i += stride) {
  found[i] = ts::search_cdf(cdf + i / count * size, ts::u32(size), ts::widened_word(bits[i]));
}
