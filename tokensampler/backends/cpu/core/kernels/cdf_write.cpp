// A row's stored CDF.
#include "core/cdf.h"
#include "core/kernels/cdf_grid.h"

namespace tokensampler::TS_ISA {
namespace {

// False if the total does not fit.
bool write_on_grid(const Source& source, Scale scale, int bits, uint64_t* cdf) {
  return each_mass(source, scale, bits, [cdf](Mass mass) mutable { *cdf++ = mass; });
}

// All the mass goes to the first +inf, or to category 0 if nothing is left to draw.
void write_certainty(const Source& source, float top, uint64_t* cdf) {
  const size_t first = top > 0 ? first_infinite(source) : 0;
  std::fill(cdf, cdf + first, 0);
  std::fill(cdf + first, cdf + source.size(), Mass{1} << kFinestBits);
}

}  // namespace

void write_cdf(const RowView& scores, uint64_t* cdf) {
  const Source source(scores);
  const float top = top_score(source);
  if (std::isinf(top)) return write_certainty(source, top, cdf);
  const Scale scale(top, 1);
  int bits = grid_bounds(source, scale).fine;
  while (!write_on_grid(source, scale, bits, cdf) && bits > kCoarsestBits) --bits;
}

}  // namespace tokensampler::TS_ISA
