// Draws without replacement: the categories that arrive first, as in reference/cdf.py.
#include "core/cdf.h"
#include "core/kernels/cdf_arrivals.h"
#include "core/kernels/cdf_grid.h"
#include "core/kernels/cdf_words.h"

namespace tokensampler::TS_ISA {
namespace {

using Longs = uint64_t __attribute__((vector_size(sizeof(Doubles))));

constexpr size_t kDoubleLanes = kLanes / 2;
constexpr int kInStep = 4;  // vectors whose logarithms do not wait for each other
constexpr int kMantissaBits = 52;
static_assert(kBlock % kBatch == 0 && kBatch <= 64 && kBlock <= kMostArrivalsAtOnce);

// (word >> 11 | 1) / 2^53, exactly.
TS_INLINE Doubles uniform(Longs words) {
  return Doubles(words >> (64 - kMantissaBits) | bit_cast<uint64_t>(1.0)) - (1 - 0x1p-53);
}

// portable_log2 of each lane, operation for operation.
TS_INLINE void log2_in_place(Doubles (&x)[kInStep]) {
  const uint64_t one = bit_cast<uint64_t>(1.0), least_mantissa = bit_cast<uint64_t>(0.75);
  Doubles exponent[kInStep], z[kInStep], series[kInStep] = {};
  repeat<kInStep>([&](int i) {
    const Longs biased = (Longs(x[i]) + (one - least_mantissa)) >> kMantissaBits;
    const Doubles mantissa = Doubles(Longs(x[i]) + one - (biased << kMantissaBits));
    exponent[i] = Doubles(biased | bit_cast<uint64_t>(0x1p52)) - (0x1p52 + 1023);
    z[i] = (mantissa - 1) / (mantissa + 1);
  });
  TS_UNROLL
  for (int n = 21; n > 0; n -= 2) {
    repeat<kInStep>([&](int i) { series[i] = series[i] * (z[i] * z[i]) + 1.0 / n; });
  }
  repeat<kInStep>([&](int i) { x[i] = exponent[i] + 2 * kLog2E * z[i] * series[i]; });
}

// The categories of one block that may arrive before the deadline.
class Candidates {
 public:
  // Takes them from kBatch categories. The wait -log2(u) is more than 1.44 (1 - u), so most are
  // known to be late without a logarithm, as is any of rate 0.
  void gather(size_t first, const uint64_t* words, const float* rates, double deadline) {
    constexpr double kBelowLog2E = 1.44;
    double uniforms[kBatch];
    uint64_t early = 0;
    TS_UNROLL
    for (size_t i = 0; i < kBatch; i += kDoubleLanes) {
      const Doubles u = uniform(load<Longs>(words + i));
      store(uniforms + i, u);
      early |= uint64_t{double_bits(1 - u < deadline / kBelowLog2E * read_doubles(rates + i))} << i;
    }
    size_t count = count_;
    for (; early; early &= early - 1, ++count) {
      const int i = __builtin_ctzll(early);
      uniforms_[count] = uniforms[i], rates_[count] = rates[i];
      indices_[count] = uint32_t(first + i);
    }
    count_ = count;
  }

  void hand_over(EarliestArrivals& earliest) {
    double times[kBlock];
    for (size_t first = 0; first < count_; first += kInStep * kDoubleLanes) {
      const auto at = [=](int i) { return first + i * kDoubleLanes; };
      Doubles x[kInStep];
      repeat<kInStep>([&](int i) { x[i] = load<Doubles>(uniforms_ + at(i)); });
      log2_in_place(x);
      repeat<kInStep>([&](int i) { store(times + at(i), -x[i] / read_doubles(rates_ + at(i))); });
    }
    earliest.add(times, indices_, count_);
    count_ = 0;
  }

 private:
  double uniforms_[kBlock] = {};  // a last vector reads past the count
  float rates_[kBlock] = {};
  uint32_t indices_[kBlock];
  size_t count_ = 0;
};

}  // namespace

size_t draw_distinct(const RowView& row_view, uint64_t seed, uint32_t row, size_t count,
                     Arrival* memory, uint32_t* found) {
  const Source source(row_view);
  const float top = top_score(source);
  if (count == 0 || top == -kInfinity) return 0;
  if (top == kInfinity) {
    found[0] = uint32_t(first_infinite(source));
    return 1;
  }
  const Scale scale(top, 1);
  const float rounds_to_zero = std::ldexp(0.5f, kFinestBits - finest_bits(source, scale));

  EarliestArrivals earliest(memory, source.size(), count);
  Candidates candidates;
  alignas(64) float buffer[kBlock], rates[kBatch];
  alignas(64) uint64_t words[kBatch];
  for (size_t block = 0; block < source.blocks(); ++block) {
    earliest.make_room();
    const float* scores = source.read(block, buffer);
    const size_t start = block * kBlock, length = std::min(kBlock, source.size() - start);
    for (size_t batch = 0; batch < length; batch += kBatch) {
      for (size_t i = 0; i < kBatch; i += kLanes) {
        const Floats rate = unrounded(load(scores + batch + i), scale, kFinestBits);
        store(rates + i, or_zero(rate > rounds_to_zero, rate));
      }
      make_words(seed, row, start + batch, words);
      candidates.gather(start + batch, words, rates, earliest.deadline());
    }
    candidates.hand_over(earliest);
  }
  return earliest.finish(found);
}

}  // namespace tokensampler::TS_ISA
