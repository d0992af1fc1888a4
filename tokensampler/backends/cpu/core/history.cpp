#include "core/history.h"

#include <algorithm>

namespace tokensampler {
namespace {

constexpr uint64_t kHashBase = 0x9E3779B97F4A7C15u;

}  // namespace

void History::truncate(size_t size) {
  for (auto& [name, window] : windows_) {
    move(window, std::min(window.begin, size), std::min(window.end, size));
  }
  for (auto& [context, known] : contexts_) {
    for (; !known.links.empty() && context + known.links.size() > size; known.links.pop_back()) {
      const size_t index = context + known.links.size() - 1;
      known.latest[hash_before(index, context, known)] = known.links.back().replaced;
    }
  }
  for (auto& [pattern, found] : occurrences_) {
    while (!found.ends.empty() && found.ends.back() > size) found.ends.pop_back();
    found.searched = std::min(found.searched, size);
  }
  hashes_.resize(std::min(hashes_.size(), size + 1));
  tokens_.resize(size);
}

const TokenSet& History::window(WindowName name, size_t length) {
  Window& window = windows_[name];
  move(window, tokens_.size() - length, tokens_.size());
  return window.set;
}

void History::move(Window& window, size_t begin, size_t end) {
  while (window.begin < std::min(begin, window.end)) window.set.remove(tokens_[window.begin++]);
  while (window.end > std::max(end, window.begin)) window.set.remove(tokens_[--window.end]);
  if (window.begin == window.end) window.begin = window.end = begin;
  while (window.begin > begin) window.set.add(tokens_[--window.begin]);
  while (window.end < end) window.set.add(tokens_[window.end++]);
}

int64_t History::hash_before(size_t index, size_t context, const Contexts& contexts) const {
  return int64_t(hashes_[index] - hashes_[index - context] * contexts.power);
}

void History::followers(size_t context, size_t length, Tokens& found) {
  found.clear();
  const size_t size = tokens_.size();
  if (length <= context) return;
  while (hashes_.size() <= size) {
    hashes_.push_back(hashes_.back() * kHashBase + uint64_t(tokens_[hashes_.size() - 1]) + 1);
  }
  Contexts& known = contexts_[context];
  if (!known.power) {
    known.power = 1;
    for (size_t i = 0; i < context; ++i) known.power *= kHashBase;
  }
  const auto same = [&](size_t a, size_t b, size_t count) {
    return std::equal(tokens_.data() + a, tokens_.data() + a + count, tokens_.data() + b);
  };
  for (size_t index = context + known.links.size(); index < size; ++index) {
    size_t& latest = known.latest[hash_before(index, context, known)];
    // If the chain's newest link has the same context and token, the new link replaces it.
    // Otherwise a text that goes in circles would have chains as long as itself.
    const bool repeats = latest && same(latest - 1 - context, index - context, context + 1);
    known.links.push_back({repeats ? known.links[latest - 1 - context].earlier : latest, latest});
    latest = index + 1;
  }
  for (size_t after = known.latest.get(hash_before(size, context, known));
       after > size - length + context; after = known.links[after - 1 - context].earlier) {
    if (same(after - 1 - context, size - context, context)) found.push_back(tokens_[after - 1]);
  }
}

const std::vector<size_t>& History::ends_of(const std::vector<int32_t>& pattern) {
  Occurrences& found = occurrences_[pattern];
  while (found.searched < tokens_.size()) {
    const size_t end = ++found.searched;
    if (end >= pattern.size() &&
        std::equal(pattern.begin(), pattern.end(), tokens_.data() + end - pattern.size())) {
      found.ends.push_back(end);
    }
  }
  return found.ends;
}

}  // namespace tokensampler
