// Prints the largest share of its allowed error that each quality of estimate uses, over blocks of
// equal scores, in which no errors cancel.

#include <cstdio>

#include "core/kernels/estimate.h"

namespace tokensampler {
TS_DECLARE(void print_worst_errors())

namespace TS_ISA {

template <Quality kQuality>
double worst_error() {
  double worst = 0;
  for (const float top : {0.0f, 23.7f, -1e4f}) {
    for (const double temperature : {1.0, 0.013, 1e15}) {
      const Scale scale(top, temperature);
      for (double exponent = 0; exponent > -43; exponent -= 0x1p-10 * 1.0123) {
        float block[kBlock];
        std::fill_n(block, kBlock, float(top + exponent / scale.factor));
        const double estimate = estimate_mass<kQuality>(block, scale);
        const double error = std::abs(estimate - double(exact_mass(block, kBlock, scale)));
        worst = std::max(worst, error / estimate_error<kQuality>(estimate));
      }
    }
  }
  return worst;
}

void print_worst_errors() {
  std::printf("%f %f\n", worst_error<Quality::kRough>(), worst_error<Quality::kClose>());
}

}  // namespace TS_ISA
}  // namespace tokensampler

#ifndef TS_AVX2
int main() {
  using namespace tokensampler;
  TS_BEST(print_worst_errors)();
}
#endif
