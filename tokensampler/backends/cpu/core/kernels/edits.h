// The edits of reference/edits.py. Their cost follows the ids that they touch, not the row.
#pragma once

#include "core/kernels/measures.h"
#include "core/kernels/past.h"

namespace tokensampler::TS_ISA {

inline void ban(Row& row, const TokenSet& tokens) {
  row.penalize({&tokens, Penalty::Action::kBan});
}

template <class Ids>
void ban_each(Row& row, const Ids& tokens) {
  if (tokens.empty()) return;
  row.edit([&](auto change) {
    for (const auto token : tokens) change(token, [](float) { return -kInfinity; });
  });
}

inline void bias(Row& row, const Step& step) {
  if (step.banned.words()) return ban(row, step.banned);
  row.edit([&](auto change) {
    for (size_t i = 0; i < step.ids.size(); ++i) {
      const float amount = untempered(step.values[i], row.temperature);
      const bool bans = step.values[i] == -kInfinity;
      change(step.ids[i], [=](float score) { return bans ? -kInfinity : add_to(score, amount); });
    }
  });
}

inline void allow(Row& row, const Step& step) {
  List& list = row.new_list(step.ids.size());
  for (const int32_t token : step.ids) {
    if (const std::optional<size_t> index = row.find(token)) list.push(row.at(*index), token);
  }
  list.finish();
  row.adopt_list();
}

// A score less `zero` is a tempered log-probability, which the penalty multiplies.
inline void penalize_logprobs(Row& row, const TokenSet& tokens, float factor) {
  if (std::isinf(row.top())) return;
  const float zero = limit_float(row.top() + log2_mass(total_mass(row)) * kLn2 * row.temperature);
  row.edit_each(tokens, [=](float score, size_t) { return flush(zero + (score - zero) * factor); });
}

inline void repetition_penalty(Workspace& work, const Inputs& inputs, double penalty, Window window,
                               bool normalized) {
  if (penalty == 1) return;
  const float up = float(limit_factor(penalty)), down = float(1 / limit_factor(penalty));
  const TokenSet& tokens = seen(work, inputs, window, false);
  if (normalized) return penalize_logprobs(work.row, tokens, up);
  work.row.penalize({&tokens, Penalty::Action::kScale, up, down});
}

inline void count_penalty(Workspace& work, const Inputs& inputs, double penalty, Window window,
                          bool each_time) {
  if (penalty == 0) return;
  const auto action = each_time ? Penalty::Action::kAddEachTime : Penalty::Action::kAdd;
  const TokenSet& tokens = seen(work, inputs, window, each_time);
  work.row.penalize({&tokens, action, 1, 1, -penalty, work.row.temperature});
}

inline auto first_breaker_from(const Step& step, int64_t token) {
  return std::partition_point(step.sequences.begin(), step.sequences.end(),
                              [=](const Sequence& b) { return b[0] < token; });
}

// The length of the longest breaker with which these tokens start, or 0. Breakers are sorted, so
// each token narrows a range of them, in which one that ends there comes first.
template <class Iterator>
size_t longest_breaker(const Step& step, Iterator tokens, size_t count) {
  auto first = step.sequences.begin(), last = step.sequences.end();
  size_t longest = 0;
  for (size_t i = 0; i < count && first != last; ++i) {
    narrow(first, last, i, tokens[i]);
    for (; first != last && first->size() == i + 1; ++first) longest = i + 1;
  }
  return longest;
}

// How many tokens follow the breaker that starts last (the longest one, if several do).
inline size_t tokens_since_breaker(const Tokens& newest_first, const Step& step) {
  for (size_t age = 0; age < newest_first.size() && !step.sequences.empty(); ++age) {
    const auto forwards = std::make_reverse_iterator(newest_first.begin() + age + 1);
    const auto b = first_breaker_from(step, *forwards);
    if (b == step.sequences.end() || b->front() != *forwards) continue;
    if (const size_t length = longest_breaker(step, forwards, age + 1)) return age + 1 - length;
  }
  return newest_first.size();
}

inline double power(double base, size_t exponent) {
  double result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

inline void dry(Workspace& work, const Inputs& inputs, const double* settings, const Step& step) {
  const double multiplier = settings[0], base = settings[1], allowed = settings[2];
  if (multiplier == 0) return;
  const Tokens& tokens = recent(work, inputs, {settings[3], settings[4] != 0});
  const size_t limit = tokens_since_breaker(tokens, step);
  if (double(limit) < allowed) return;

  work.tally.clear();
  each_repeat(work, tokens, size_t(allowed), [&](int64_t next, size_t length) {
    size_t& longest = work.tally[next];
    longest = std::max(longest, std::min(length, limit));
  });
  work.row.edit([&](auto change) {
    for (const auto [token, length] : work.tally.entries()) {
      const auto b = first_breaker_from(step, token);
      if (b != step.sequences.end() && b->size() == 1 && b->front() == token) continue;
      const double penalty = multiplier * power(base, length - size_t(allowed));
      const float amount = untempered(-penalty, work.row.temperature);
      change(token, [=](float score) { return add_to(score, amount); });
    }
  });
}

}  // namespace tokensampler::TS_ISA
