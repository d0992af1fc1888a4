// The random words of a row: words() in reference/cdf.py.
#pragma once

#include "core/kernels/philox.h"

namespace tokensampler::TS_ISA {

constexpr uint32_t kCounterDomain = 0xFFFFFFFF;
constexpr size_t kVectors = 4;  // of counters, whose multiplications do not wait for each other
constexpr size_t kBatch = 2 * kVectors * kLanes;

// The words of kBatch draws from number `first`, a multiple of kBatch: philox() in every lane.
inline void make_words(uint64_t seed, uint32_t row, uint64_t first, uint64_t* words) {
  Words c0[kVectors], c1[kVectors], c2[kVectors], c3[kVectors];
  TS_UNROLL
  for (size_t v = 0; v < kVectors; ++v) {
    c0[v] = Words{} + kCounterDomain, c1[v] = Words{} + row;
    c2[v] = Words(lane_numbers()) + uint32_t(first / 2 + v * kLanes);
    c3[v] = Words{} + uint32_t(first / 2 >> 32);
  }
  uint32_t k0 = uint32_t(seed), k1 = uint32_t(seed >> 32);
  TS_UNROLL
  for (int round = 0; round < kPhiloxRounds; ++round) {
    TS_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      const WideProduct a = wide_product(c0[v], kPhiloxMultipliers[0]);
      const WideProduct b = wide_product(c2[v], kPhiloxMultipliers[1]);
      c0[v] = b.high ^ c1[v] ^ k0, c1[v] = b.low;
      c2[v] = a.high ^ c3[v] ^ k1, c3[v] = a.low;
    }
    k0 += kPhiloxKeySteps[0], k1 += kPhiloxKeySteps[1];
  }
  uint32_t parts[4][kBatch / 2];
  TS_UNROLL
  for (size_t v = 0, i = 0; v < kVectors; ++v, i += kLanes) {
    store(parts[0] + i, c0[v]), store(parts[1] + i, c1[v]);
    store(parts[2] + i, c2[v]), store(parts[3] + i, c3[v]);
  }
  for (size_t i = 0; i < kBatch / 2; ++i) {
    words[2 * i] = uint64_t{parts[1][i]} << 32 | parts[0][i];
    words[2 * i + 1] = uint64_t{parts[3][i]} << 32 | parts[2][i];
  }
}

}  // namespace tokensampler::TS_ISA
