// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC11), as in reference/philox.py.
#pragma once

#include <array>

#include "core/kernels/simd.h"

namespace tokensampler::TS_ISA {

constexpr uint32_t kPhiloxMultipliers[] = {0xD2511F53, 0xCD9E8D57};
constexpr uint32_t kPhiloxKeySteps[] = {0x9E3779B9, 0xBB67AE85};
constexpr int kPhiloxRounds = 10;

// The two 64-bit words of one counter value.
TS_INLINE std::array<uint64_t, 2> philox(uint32_t c0, uint32_t c1, uint32_t c2, uint32_t c3,
                                         uint64_t seed) {
  uint32_t k0 = uint32_t(seed), k1 = uint32_t(seed >> 32);
  TS_UNROLL
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = uint64_t{c0} * kPhiloxMultipliers[0];
    const uint64_t second = uint64_t{c2} * kPhiloxMultipliers[1];
    c0 = uint32_t(second >> 32) ^ c1 ^ k0, c1 = uint32_t(second);
    c2 = uint32_t(first >> 32) ^ c3 ^ k1, c3 = uint32_t(first);
    k0 += kPhiloxKeySteps[0], k1 += kPhiloxKeySteps[1];
  }
  return {uint64_t{c1} << 32 | c0, uint64_t{c3} << 32 | c2};
}

// All the randomness of one draw.
struct Key {
  static constexpr int kFirstCoinWord = 32;  // words 0 to 23 belong to the bits of the token id

  uint64_t seed, stream, position;

  uint64_t word(int index) const {
    const auto words = philox(uint32_t(index / 2), uint32_t(stream), uint32_t(position),
                              uint32_t(position >> 32), seed);
    return words[index % 2];
  }
};

}  // namespace tokensampler::TS_ISA
