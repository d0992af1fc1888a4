// What steps ask of the tokens before a draw. A History has the answers at hand; an array is read.
#pragma once

#include "core/kernels/workspace.h"

namespace tokensampler::TS_ISA {

// The last `size` tokens, or fewer if the prompt's are spared.
struct Window {
  double size;
  bool spares_prompt = false;

  size_t length(const Inputs& inputs) const {
    const Past& past = inputs.past;
    const size_t all = past.history ? past.history->tokens().size() : past.length;
    const size_t most = spares_prompt ? std::min<uint64_t>(inputs.generated, all) : all;
    return size_t(std::min(size, double(most)));
  }
};

// Calls visit(token) for the window's tokens, newest first. Each is read once, in case it changes.
template <class Visit>
TS_INLINE void each_recent(const Inputs& inputs, Window window, Visit visit) {
  const Past& past = inputs.past;
  const int64_t* const tokens = past.history ? past.history->tokens().data() : past.tokens;
  size_t index = past.history ? past.history->tokens().size() : past.length;
  for (size_t left = window.length(inputs); left > 0 && index > 0;) {
    const int64_t token = __atomic_load_n(tokens + --index, __ATOMIC_RELAXED);
    if (token >= 0) visit(token), --left;
  }
}

// The window's tokens, newest first.
inline const Tokens& recent(Workspace& work, const Inputs& inputs, Window window) {
  work.recent.resize(window.length(inputs));
  int64_t* next = work.recent.data();
  each_recent(inputs, window, [&](int64_t token) { *next++ = token; });
  work.recent.resize(next - work.recent.data());
  return work.recent;
}

// The window's tokens as a set, which stays as it is to the end of the row.
inline const TokenSet& seen(Workspace& work, const Inputs& inputs, Window window, bool counted) {
  if (History* const history = inputs.past.history) {
    return history->window({window.size, window.spares_prompt}, window.length(inputs));
  }
  if (work.sets_in_use == work.sets.size()) work.sets.emplace_back();
  TokenSet& set = work.sets[work.sets_in_use++];
  const size_t width = work.width;
  set.clear(width);
  each_recent(inputs, window, [&](size_t token) {
    if (token < width) counted ? set.add(token) : set.mark(token);
  });
  return set;
}

// Calls visit(next token, length) for each earlier place at which the history agrees with its own
// end for at least `shortest` tokens. This is the Z algorithm: within the match that reaches
// farthest back, [start, reach), earlier answers are reused.
template <class Visit>
void each_repeat(Workspace& work, const Tokens& newest_first, size_t shortest, Visit visit) {
  const size_t size = newest_first.size();
  size_t* const matches = work.matches.reserve(size);
  for (size_t age = 1, start = 0, reach = 0; age < size; ++age) {
    size_t length = age < reach ? std::min(matches[age - start], reach - age) : 0;
    while (age + length < size && newest_first[length] == newest_first[age + length]) ++length;
    matches[age] = length;
    if (age + length > reach) start = age, reach = age + length;
    if (length >= shortest) visit(newest_first[age - 1], length);
  }
}

// Of sorted sequences that agree before `index`, keeps those that have this token there.
template <class Iterator>
void narrow(Iterator& first, Iterator& last, size_t index, int64_t token) {
  first = std::partition_point(first, last, [=](const Sequence& s) { return s[index] < token; });
  last = std::partition_point(first, last, [=](const Sequence& s) { return s[index] == token; });
}

}  // namespace tokensampler::TS_ISA
