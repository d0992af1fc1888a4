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

  // About how many of the blocks with the highest bounds hold one token as good as the last bound.
  // It was fitted to real rows with Zipf's law for a history, and moves only the time taken.
  double blocks_per_token(size_t size) const {
    constexpr double kLeast = 1.25, kPerRootOfShare = 6, kUnderAMask = 2;
    size_t most = 0;
    for (const Penalty& penalty : penalties_) most = std::max(most, penalty.tokens->size());
    const double share = std::min(double(most) / double(size), 1.0);
    return (kLeast + kPerRootOfShare * std::sqrt(share)) * (mask_.given ? kUnderAMask : 1);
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
    if (!defers_in(block) && !edited(block * kWordsPerBlock) &&
        !edited(block * kWordsPerBlock + 1)) {
      return scores;
    }
    constexpr int kFew = 6;  // up to this many of 64 scores are cheaper penalised one by one
    for (size_t start = 0, word = block * kWordsPerBlock; start < kBlock; start += 64, ++word) {
      float* const own = buffer + start;
      if (mask_.given) {
        change_where(~allowed(word), scores + start, own, [](Floats) { return splat(-kInfinity); });
      } else if (scores != buffer) {
        std::copy_n(scores + start, 64, own);
      }
      for (const Penalty& penalty : penalties_) {
        const uint64_t bits = penalty.tokens->word(word);
        if (__builtin_popcountll(bits) > kFew && penalty.action != Penalty::Action::kAddEachTime) {
          change_where(bits, own, own, penalty);
        } else {
          each_bit(bits, 0, [&](size_t i) { own[i] = penalty(own[i], word * 64 + i); });
        }
      }
      each_bit(edited(word), 0, [&](size_t i) { own[i] = edits_[word * 64 + i]; });
    }
    return buffer;
  }

 private:
  // Copies 64 scores, with change(scores) in place of those whose bit is set.
  template <class Change>
  static TS_INLINE void change_where(uint64_t bits, const float* from, float* to, Change change) {
    const Words lanes = (Words{} + 1) << Words(lane_numbers());
    for (int half = 0; half < 64; half += 32) {
      const Words own = Words{} + uint32_t(bits >> half);
      TS_UNROLL
      for (int bit = 0; bit < 32; bit += kLanes) {
        const Floats x = load(from + half + bit);
        store(to + half + bit, (own & lanes << bit) == 0 ? x : change(x));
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
