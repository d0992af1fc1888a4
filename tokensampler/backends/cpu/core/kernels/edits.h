// The edits of reference/edits.py. Their cost follows the ids that they touch, not the row.
#pragma once

#include "core/job.h"
#include "core/kernels/workspace.h"

namespace tokensampler::TS_ISA {

struct History {
  const int64_t* tokens;  // negative ids are padding
  size_t length;
};

inline float flush(float x) { return std::abs(x) < std::numeric_limits<float>::min() ? 0.0f : x; }

// What adds an amount to a tempered score.
inline auto adding(double amount, const Row& row) {
  const float scaled = flush(limit_float(amount * row.temperature));
  return [=](float score) { return flush(flush(score) + scaled); };
}

// The last `window` tokens, newest first.
inline const std::vector<int64_t>& recent(Workspace& work, History history, double window) {
  const size_t most = size_t(std::min(window, double(history.length)));
  work.recent.resize(most);
  size_t count = 0;
  for (size_t i = history.length; i > 0 && count < most; --i) {
    if (history.tokens[i - 1] >= 0) work.recent[count++] = history.tokens[i - 1];
  }
  work.recent.resize(count);
  return work.recent;
}

// Changes the score of each token in the window by what `edit_for(how often it occurs)` returns.
template <class EditFor>
void penalise(Workspace& work, History history, double window, EditFor edit_for) {
  const std::vector<int64_t>& tokens = recent(work, history, window);
  work.tally.start(tokens.size());
  for (const int64_t token : tokens) ++work.tally[token];
  work.row.edit([&](auto change) {
    for (const auto [token, count] : work.tally.entries()) change(token, edit_for(count));
  });
}

inline void bias(Row& row, const Step& step) {
  row.edit([&](auto change) {
    for (size_t i = 0; i < step.ids.size(); ++i) {
      const auto add = adding(step.values[i], row);
      const bool bans = step.values[i] == -kInfinity;
      change(step.ids[i], [&](float score) { return bans ? -kInfinity : add(score); });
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

inline void repetition_penalty(Workspace& work, History history, double penalty, double window) {
  if (penalty == 1) return;
  const float up = float(limit_factor(penalty)), down = float(1 / limit_factor(penalty));
  penalise(work, history, window, [=](size_t) {
    return [=](float score) { return flush(flush(score) * (flush(score) < 0 ? up : down)); };
  });
}

inline void count_penalty(Workspace& work, History history, double penalty, double window,
                          bool each_time) {
  if (penalty == 0) return;
  penalise(work, history, window, [&](size_t count) {
    return adding(-penalty * double(each_time ? count : 1), work.row);
  });
}

inline auto first_breaker_from(const Step& step, int64_t token) {
  return std::partition_point(step.breakers.begin(), step.breakers.end(),
                              [=](const std::vector<int32_t>& b) { return b[0] < token; });
}

// The length of the longest breaker with which these tokens start, or 0. Breakers are sorted, so
// each token narrows a range of them, in which one that ends there comes first.
template <class Tokens>
size_t longest_breaker(const Step& step, Tokens tokens, size_t count) {
  auto first = step.breakers.begin(), last = step.breakers.end();
  size_t longest = 0;
  for (size_t i = 0; i < count && first != last; ++i) {
    first = std::partition_point(first, last, [=](const auto& b) { return b[i] < tokens[i]; });
    last = std::partition_point(first, last, [=](const auto& b) { return b[i] == tokens[i]; });
    for (; first != last && first->size() == i + 1; ++first) longest = i + 1;
  }
  return longest;
}

// How many tokens follow the breaker that starts last (the longest one, if several do).
inline size_t tokens_since_breaker(const std::vector<int64_t>& newest_first, const Step& step) {
  for (size_t age = 0; age < newest_first.size() && !step.breakers.empty(); ++age) {
    const auto forwards = std::make_reverse_iterator(newest_first.begin() + age + 1);
    const auto b = first_breaker_from(step, *forwards);
    if (b == step.breakers.end() || b->front() != *forwards) continue;
    if (const size_t length = longest_breaker(step, forwards, age + 1)) return age + 1 - length;
  }
  return newest_first.size();
}

inline double power(double base, size_t exponent) {
  double result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

inline void dry(Workspace& work, History history, const double* settings, const Step& step) {
  const double multiplier = settings[0], base = settings[1], allowed = settings[2];
  if (multiplier == 0) return;
  const std::vector<int64_t>& tokens = recent(work, history, settings[3]);
  const size_t size = tokens.size(), limit = tokens_since_breaker(tokens, step);
  if (double(limit) < allowed) return;

  // The Z algorithm: matches[age] is how far the history before that age agrees with its own end.
  // Within the match that reaches farthest back, [start, reach), earlier answers are reused.
  size_t* const matches = work.matches.reserve(size);
  work.tally.start(size);
  for (size_t age = 1, start = 0, reach = 0; age < size; ++age) {
    size_t length = age < reach ? std::min(matches[age - start], reach - age) : 0;
    while (age + length < size && tokens[length] == tokens[age + length]) ++length;
    matches[age] = length;
    if (age + length > reach) start = age, reach = age + length;
    if (double(length) < allowed) continue;
    size_t& longest = work.tally[tokens[age - 1]];
    longest = std::max(longest, std::min(length, limit));
  }
  work.row.edit([&](auto change) {
    for (const auto [token, length] : work.tally.entries()) {
      const auto b = first_breaker_from(step, token);
      if (b != step.breakers.end() && b->size() == 1 && b->front() == token) continue;
      change(token, adding(-multiplier * power(base, length - size_t(allowed)), work.row));
    }
  });
}

}  // namespace tokensampler::TS_ISA
