// The edits of reference/controls.py, which forbid or force tokens by what came before.
#pragma once

#include "core/kernels/edits.h"
#include "core/kernels/ranks.h"

namespace tokensampler::TS_ISA {

inline void banned_sequences(Workspace& work, const Inputs& inputs, const Step& step) {
  if (step.banned.words()) ban(work.row, step.banned);
  const Tokens& tokens = recent(work, inputs, {double(step.longest_context)});
  work.found.clear();
  auto first = step.sequences.begin(), last = step.sequences.end();
  for (size_t age = 0; age < tokens.size() && first != last; ++age) {
    narrow(first, last, age, tokens[age]);
    for (; first != last && (*first)[age + 1] < 0; ++first) work.found.push_back(first->back());
  }
  ban_each(work.row, work.found);
}

inline void no_repeat_ngram(Workspace& work, const Inputs& inputs, double n, Window window) {
  if (n == 0) return;
  if (n == 1) return ban(work.row, seen(work, inputs, window, false));
  if (History* const history = inputs.past.history) {
    history->followers(size_t(n) - 1, window.length(inputs), work.found);
  } else {
    work.found.clear();
    each_repeat(work, recent(work, inputs, window), size_t(n) - 1,
                [&](int64_t next, size_t) { work.found.push_back(next); });
  }
  ban_each(work.row, work.found);
}

inline void min_tokens(Workspace& work, const Inputs& inputs, double n, const Step& step) {
  if (double(inputs.generated) >= n) return;
  Row& row = work.row;
  std::vector<Cut>& ends = work.ranked;
  ends.clear();
  for (const int32_t token : step.ids) ends.push_back({row.score_of(token), token});
  ban_each(row, step.ids);
  if (row.top() > -kInfinity) return;
  List& list = row.new_list(ends.size());
  for (const Cut end : ends) {
    if (end.score > -kInfinity) list.push(end.score, end.id);
  }
  list.finish();
  row.adopt_list();
}

// How many tokens follow the first start that no end follows, if there is one.
inline std::optional<size_t> open_thought(History& history, const Sequence& start,
                                          const Sequence& end) {
  const std::vector<size_t>&starts = history.ends_of(start), &ends = history.ends_of(end);
  const auto opened =
      std::upper_bound(starts.begin(), starts.end(), ends.empty() ? 0 : ends.back());
  if (opened == starts.end()) return std::nullopt;
  return history.tokens().size() - *opened;
}

inline std::optional<size_t> open_thought(const Tokens& newest_first, const Sequence& start,
                                          const Sequence& end) {
  const auto has = [&](const Sequence& pattern, size_t age) {
    return age + pattern.size() <= newest_first.size() &&
           std::equal(pattern.rbegin(), pattern.rend(), newest_first.begin() + age);
  };
  std::optional<size_t> thought;
  for (size_t age = 0; age < newest_first.size() && !has(end, age); ++age) {
    if (has(start, age)) thought = age;
  }
  return thought;
}

inline void thinking_budget(Workspace& work, const Inputs& inputs, double n, const Step& step) {
  if (double(inputs.generated) < n) return;
  const Sequence &start = step.sequences[0], &end = step.sequences[1];
  const Past& past = inputs.past;
  const std::optional<size_t> thought =
      past.history ? open_thought(*past.history, start, end)
                   : open_thought(recent(work, inputs, {double(past.length)}), start, end);
  if (!thought || double(*thought) < n) return;

  const Tokens& tokens = recent(work, inputs, {double(std::min(*thought, end.size() - 1))});
  size_t written = tokens.size();
  while (!std::equal(end.rend() - written, end.rend(), tokens.begin())) --written;
  const size_t token = end[written];
  const Bitmask mask = inputs.mask;
  if (mask.given && !(token / 32 < mask.count && mask.words[token / 32] >> token % 32 & 1)) return;
  if (token < work.width) keep_only(work.row, {0, int32_t(token)});
}

}  // namespace tokensampler::TS_ISA
