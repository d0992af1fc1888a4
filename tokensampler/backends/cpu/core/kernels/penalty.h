// An edit of every token in a set, as a value that a row can keep and apply when it reads a block.
#pragma once

#include "core/kernels/arithmetic.h"
#include "core/tally.h"

namespace tokensampler::TS_ISA {

constexpr float kLeastNormal = std::numeric_limits<float>::min();

inline float flush(float x) { return std::abs(x) < kLeastNormal ? 0.0f : x; }

TS_INLINE Floats flush(Floats x) { return or_zero(~(abs(x) < kLeastNormal), x); }

// An amount to add to tempered scores, as it is added to the untempered ones.
inline float untempered(double amount, double temperature) {
  return flush(limit_float(amount * temperature));
}

inline float add_to(float score, float amount) { return flush(flush(score) + amount); }

struct Penalty {
  enum class Action { kBan, kScale, kAdd, kAddEachTime };

  const TokenSet* tokens;
  Action action;
  float negative_factor = 1, positive_factor = 1;
  double amount = 0, temperature = 1;

  // Then no score rises, except that a negative subnormal one is flushed to zero.
  bool lowers() const { return negative_factor >= 1 && positive_factor <= 1 && amount <= 0; }

  // The new score of a token in the set. -inf and NaN stay as they are.
  TS_INLINE float operator()(float score, size_t token) const {
    switch (action) {
      case Action::kScale:
        return flush(flush(score) * (score < 0 ? negative_factor : positive_factor));
      case Action::kAdd: return add_to(score, untempered(amount, temperature));
      case Action::kAddEachTime:
        return add_to(score, untempered(amount * double(tokens->count(token)), temperature));
      default: return -kInfinity;
    }
  }

  // The same for a vector, unless the action is kAddEachTime.
  TS_INLINE Floats operator()(Floats scores) const {
    if (action == Action::kBan) return splat(-kInfinity);
    if (action == Action::kAdd) return flush(flush(scores) + untempered(amount, temperature));
    return flush(flush(scores) * (scores < 0 ? splat(negative_factor) : splat(positive_factor)));
  }
};

}  // namespace tokensampler::TS_ISA
