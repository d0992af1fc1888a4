// The tokens of one request. What the steps ask of them is kept up to date as they grow and are
// rewound, so that a step pays for the tokens that are new and not for the length of the text.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "core/tally.h"

namespace tokensampler {

using Tokens = std::vector<int64_t>;

class History {
 public:
  const Tokens& tokens() const { return tokens_; }

  // Ids are from 0 to 2^24 - 1.
  void append(int64_t token) { tokens_.push_back(token); }
  void truncate(size_t size);

  // The last `length` tokens. Callers whose lengths may differ within a step give different names.
  using WindowName = std::pair<double, bool>;
  const TokenSet& window(WindowName name, size_t length);

  // Each token that has followed the last `context` tokens, within the last `length`.
  void followers(size_t context, size_t length, Tokens& found);

  // The index after each occurrence of the pattern.
  const std::vector<size_t>& ends_of(const std::vector<int32_t>& pattern);

 private:
  struct Window {
    TokenSet set;
    size_t begin = 0, end = 0;
  };

  // The tokens that follow contexts of one length, chained by the hash of their context.
  struct Contexts {
    struct Link {
      size_t earlier;   // 1 + the index of the next token in the chain, or 0
      size_t replaced;  // what `latest` held before, for a rewind
    };
    Tally latest;             // for each hash, 1 + the index of the last token after it
    std::vector<Link> links;  // for each token that has a whole context, in order
    uint64_t power = 0;       // the hash's base to the power of the length
  };

  struct Occurrences {
    std::vector<size_t> ends;
    size_t searched = 0;
  };

  void move(Window& window, size_t begin, size_t end);
  int64_t hash_before(size_t index, size_t context, const Contexts& contexts) const;

  Tokens tokens_;
  std::vector<uint64_t> hashes_ = {0};  // of each prefix, as far as `followers` has needed them
  std::map<WindowName, Window> windows_;
  std::map<size_t, Contexts> contexts_;
  std::map<std::vector<int32_t>, Occurrences> occurrences_;
};

}  // namespace tokensampler
