// Searching a stored CDF through a guide table (Chen and Asau's method), a chunk of draws at a
// time.
#include "core/cdf.h"
#include "core/kernels/arithmetic.h"
#include "core/kernels/cdf_words.h"

namespace tokensampler::TS_ISA {
namespace {

constexpr size_t kChunk = 128;  // draws whose cache misses overlap
constexpr int kSteps = 2;       // from the guide's entry, which reach most answers
static_assert(kChunk % kBatch == 0);

// A target's bucket is its high bits. guide[b] is the first index whose CDF value lies in bucket b
// or beyond, so the answer for a target in bucket b is from guide[b] to guide[b + 1].
//
// The CDF is the caller's, and may change at any moment. So the total is read once, and every index
// is bounded by `last_` or by the guide, never by a value of the CDF.
class GuidedCdf {
 public:
  GuidedCdf(const CdfTable& table, size_t draws)
      : cdf_(table.cdf), guide_(table.guide), last_(table.size - 1), total_(read_once(last_)) {
    const int bits = guide_bits(table.size, draws);
    shift_ = std::max(63 - __builtin_clzll(total_ | 1) - bits, 0);
    const size_t buckets = bucket(total_) + 1;
    std::fill_n(guide_, buckets, 0);
    if (buckets > 1) {
      for (uint32_t i = 0; i < last_; ++i)
        guide_[bucket(std::min(read_once(i), total_)) + 1] = i + 1;
      uint32_t first = 0;
      for (size_t b = 0; b < buckets; ++b) guide_[b] = first = std::max(first, guide_[b]);
    }
    guide_[buckets] = uint32_t(last_);
  }

  // Each loop asks for the memory that the next one reads.
  template <class Word>
  void search(const Word* words, size_t count, uint32_t* found) const {
    if (total_ == 0) return void(std::fill_n(found, count, 0));
    uint64_t targets[kChunk];
    for (size_t i = 0; i < count; ++i) {
      targets[i] = mulhi(uint64_t{words[i]} << (64 - 8 * sizeof(Word)), total_);
      __builtin_prefetch(guide_ + bucket(targets[i]));
    }
    if (last_ < kSteps) {
      for (size_t i = 0; i < count; ++i) found[i] = bisect(targets[i], 0, last_);
      return;
    }
    const uint32_t last_start = uint32_t(last_ - kSteps);
    for (size_t i = 0; i < count; ++i) {
      found[i] = std::min(guide_[bucket(targets[i])], last_start);
      __builtin_prefetch(cdf_ + found[i]);
    }
    uint32_t open[kChunk], open_count = 0;
    for (size_t i = 0; i < count; ++i) {
      size_t index = found[i];
      repeat<kSteps>([&](int) { index += cdf_[index] <= targets[i]; });
      found[i] = uint32_t(index);
      open[open_count] = uint32_t(i);
      open_count += cdf_[index] <= targets[i];
    }
    for (uint32_t n = 0; n < open_count; ++n) {
      const uint32_t i = open[n];
      found[i] =
          bisect(targets[i], std::min<size_t>(found[i] + 1, last_), guide_[bucket(targets[i]) + 1]);
    }
  }

 private:
  // The shift can come to 64 bits, which C++ leaves undefined in one step.
  size_t bucket(uint64_t value) const { return value >> 1 >> shift_; }

  uint64_t read_once(size_t index) const { return __atomic_load_n(cdf_ + index, __ATOMIC_RELAXED); }

  uint32_t bisect(uint64_t target, size_t first, size_t last) const {
    for (size_t length = std::max(first, last) - first + 1; length > 1; length -= length / 2) {
      first += cdf_[first + length / 2 - 1] <= target ? length / 2 : 0;
    }
    return uint32_t(first);
  }

  const uint64_t* cdf_;
  uint32_t* guide_;
  size_t last_;
  uint64_t total_;
  int shift_;
};

template <class Word>
void search_all(const CdfTable& table, const Word* bits, size_t count, uint32_t* found) {
  const GuidedCdf guided(table, count);
  for (size_t i = 0; i < count; i += kChunk) {
    guided.search(bits + i, std::min(kChunk, count - i), found + i);
  }
}

}  // namespace

void search_cdf(const CdfTable& table, const uint32_t* bits, size_t count, uint32_t* found) {
  search_all(table, bits, count, found);
}

void search_cdf(const CdfTable& table, const uint64_t* bits, size_t count, uint32_t* found) {
  search_all(table, bits, count, found);
}

void draw_from_cdf(const CdfTable& table, uint64_t seed, uint32_t row, size_t count,
                   uint32_t* found) {
  const GuidedCdf guided(table, count);
  uint64_t words[kChunk];
  for (size_t i = 0; i < count; i += kChunk) {
    const size_t length = std::min(kChunk, count - i);
    for (size_t j = 0; j < length; j += kBatch) make_words(seed, row, i + j, words + j);
    guided.search(words, length, found + i);
  }
}

}  // namespace tokensampler::TS_ISA
