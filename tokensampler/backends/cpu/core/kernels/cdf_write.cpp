// A row's stored CDF, on the finest grid on which its total fits 64 bits.
#include <cmath>

#include "core/cdf.h"
#include "core/kernels/arithmetic.h"
#include "core/kernels/source.h"

namespace tokensampler::TS_ISA {
namespace {

constexpr int kFinestBits = 63;
constexpr int kCoarsestBits = 32;  // any row fits on this grid

// The greatest score that is not NaN, or -inf.
float top_score(const Source& source) {
  constexpr int kChains = 4;  // of comparisons that do not wait for each other
  alignas(64) float buffer[kBlock], tops[kChains * kLanes];
  std::fill_n(tops, kChains * kLanes, -kInfinity);
  for (size_t block = 0; block < source.blocks(); ++block) {
    const float* scores = source.read(block, buffer);
    TS_UNROLL
    for (size_t i = 0; i < kBlock; i += kLanes) {
      float* top = tops + i % (kChains * kLanes);
      store(top, greater(pinned(load(scores + i)), load(top)));
    }
  }
  return max_of(tops, kChains * kLanes);
}

// Weights on a grid, not yet rounded. NaN fails the comparison, and so gets weight 0. A score
// that has been raised since the top was found weighs as much as the top.
TS_INLINE Floats unrounded(Floats scores, Scale scale, int bits) {
  const Floats exponents = greater((scores - scale.top) * scale.factor, splat(float(-bits - 2)));
  return scaled_exp2(min(exponents, Floats{}), bits);
}

// A grid that is no coarser than the finest that fits, and seldom finer.
int first_guess(const Source& source, Scale scale) {
  constexpr double kBelowAnyRounding = 1 - 0x1p-12;  // a float sum has at most 32 terms here
  alignas(64) float buffer[kBlock];
  double total = 0;
  for (size_t block = 0; block < source.blocks(); ++block) {
    const float* scores = source.read(block, buffer);
    Floats sum = {};
    for (size_t i = 0; i < kBlock; i += kLanes) {
      sum += unrounded(load(scores + i), scale, kFinestBits);
    }
    total += sum_of_lanes(sum);
  }
  const int excess = std::ilogb(std::max(total * kBelowAnyRounding, 0x1p63)) - 63;
  return kFinestBits - excess;
}

// False if the total does not fit.
bool write_on_grid(const Source& source, Scale scale, int bits, uint64_t* cdf) {
  alignas(64) float buffer[kBlock], weights[kBlock];
  Mass mass = 0;
  for (size_t block = 0; block < source.blocks(); ++block) {
    const float* scores = source.read(block, buffer);
    for (size_t i = 0; i < kBlock; i += kLanes) {
      store(weights + i, round(unrounded(load(scores + i), scale, bits)));
    }
    const size_t count = std::min(kBlock, source.size() - block * kBlock);
    TS_UNROLL
    for (size_t i = 0; i < count; ++i) {
      if (__builtin_add_overflow(mass, Mass(weights[i]), &mass)) return false;
      *cdf++ = mass;
    }
  }
  return true;
}

// All the mass goes to the first +inf, or to category 0 if nothing is left to draw.
void write_certainty(const Source& source, float top, uint64_t* cdf) {
  size_t first = 0;
  while (top > 0 && first + 1 < source.size() && source.at(first) != top) ++first;
  std::fill(cdf, cdf + first, 0);
  std::fill(cdf + first, cdf + source.size(), Mass{1} << kFinestBits);
}

}  // namespace

void write_cdf(const RowView& scores, uint64_t* cdf) {
  const Source source(scores);
  const float top = top_score(source);
  if (std::isinf(top)) return write_certainty(source, top, cdf);
  const Scale scale(top, 1);
  int bits = first_guess(source, scale);
  while (!write_on_grid(source, scale, bits, cdf) && bits > kCoarsestBits) --bits;
}

}  // namespace tokensampler::TS_ISA
