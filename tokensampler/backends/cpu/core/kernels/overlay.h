// What lies between the caller's scores and a row's survivors: the bitmask, penalties that are
// applied as blocks are read, and scores that edits have replaced.
#pragma once

#include <vector>

#include "core/job.h"
#include "core/kernels/list.h"
#include "core/kernels/penalty.h"

namespace tokensampler::TS_ISA {

constexpr size_t kWordsPerBlock = kBlock / 64;

template <class Visit>
TS_INLINE void each_bit(uint64_t bits, size_t first, Visit visit) {
  for (; bits; bits &= bits - 1) visit(first + __builtin_ctzll(bits));
}

// Indices are ids here, except that a list can have replaced scores too.
class Overlay {
 public:
  void clear() { mask_ = {}, penalties_.clear(), has_edits_ = false; }

  bool empty() const { return !defers() && !has_edits_; }

  // Whether some scores are lower than the maxima of their blocks know.
  bool defers() const { return mask_.given || !penalties_.empty(); }

  bool defers_in(size_t block) const {
    uint64_t bits = 0;
    for (size_t word = block * kWordsPerBlock; word < (block + 1) * kWordsPerBlock; ++word) {
      bits |= ~allowed(word);
      for (const Penalty& penalty : penalties_) bits |= penalty.tokens->word(word);
    }
    return bits;
  }

  void set_mask(Bitmask mask) { mask_ = mask; }

  // The bitmask's bits for 64 tokens. It forbids what it does not reach.
  TS_INLINE uint64_t allowed(size_t word) const {
    if (!mask_.given) return ~uint64_t{0};
    if (2 * word + 1 < mask_.count) return load<uint64_t>(mask_.words + 2 * word);
    return 2 * word < mask_.count ? uint32_t(mask_.words[2 * word]) : 0;
  }

  // A replaced score has been through all penalties so far, so it takes each new one at once.
  void defer(const Penalty& penalty) {
    penalties_.push_back(penalty);
    for (size_t word = 0; has_edits_ && word < words_; ++word) {
      each_bit(edited(word) & penalty.tokens->word(word), word * 64,
               [&](size_t token) { edits_[token] = penalty(edits_[token], token); });
    }
  }

  void allow_edits(size_t blocks) {
    if (std::exchange(has_edits_, true)) return;
    words_ = blocks * kWordsPerBlock;
    std::fill_n(edited_.reserve(words_), words_, 0);
    edits_.reserve(blocks * kBlock);
  }

  void replace(size_t index, float score) {
    edits_[index] = score;
    edited_[index / 64] |= uint64_t{1} << index % 64;
  }

  TS_INLINE uint64_t edited(size_t word) const { return has_edits_ ? edited_[word] : 0; }

  // What becomes of one of the caller's scores.
  TS_INLINE float revise(size_t index, float score) const {
    if (edited(index / 64) >> index % 64 & 1) return edits_[index];
    if (!(allowed(index / 64) >> index % 64 & 1)) return -kInfinity;
    for (const Penalty& penalty : penalties_) {
      if (penalty.tokens->has(index)) score = penalty(score, index);
    }
    return score;
  }

  // The same for a block. The result is in `buffer`, or is `scores` if none of them changes.
  const float* revise(size_t block, const float* scores, float* buffer) const {
    const size_t first = block * kBlock;
    const auto change = [&](uint64_t bits, size_t word, auto new_score) {
      if (bits && scores != buffer) scores = std::copy_n(scores, kBlock, buffer) - kBlock;
      each_bit(bits, word * 64, [&](size_t i) { buffer[i - first] = new_score(i); });
    };
    if (mask_.given) apply_mask(block, scores, buffer), scores = buffer;
    for (size_t word = first / 64; word < (first + kBlock) / 64; ++word) {
      for (const Penalty& penalty : penalties_) {
        change(penalty.tokens->word(word), word,
               [&](size_t i) { return penalty(buffer[i - first], i); });
      }
      change(edited(word), word, [&](size_t i) { return edits_[i]; });
    }
    return scores;
  }

 private:
  TS_INLINE void apply_mask(size_t block, const float* scores, float* buffer) const {
    const Words lanes = (Words{} + 1) << Words(lane_numbers());
    for (size_t half = 0; half < kBlock / 32; ++half) {
      const uint64_t word = allowed(block * kWordsPerBlock + half / 2);
      const Words bits = Words{} + uint32_t(word >> half % 2 * 32);
      TS_UNROLL
      for (int bit = 0; bit < 32; bit += kLanes) {
        const size_t i = half * 32 + bit;
        store(buffer + i, (bits & lanes << bit) == 0 ? splat(-kInfinity) : load(scores + i));
      }
    }
  }

  Bitmask mask_;
  std::vector<Penalty> penalties_;
  bool has_edits_ = false;
  size_t words_ = 0;
  Scratch<uint64_t> edited_;
  Scratch<float> edits_;  // only where `edited_` has a bit
};

}  // namespace tokensampler::TS_ISA
