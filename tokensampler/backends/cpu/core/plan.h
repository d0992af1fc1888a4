// A plan, as in plan.py. Nothing in core/ knows Python.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/tally.h"

namespace tokensampler {

constexpr size_t kVocabularyLimit = size_t{1} << 24;  // exclusive
constexpr size_t kSettingsPerStep = 5;

// An operation goes by its name in operations.py, in lower case. The name is hashed (FNV-1a) so
// that it can be the label of a `case`, where two names with one hash would not compile.
enum class Op : uint64_t {};

constexpr Op named(std::string_view name) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : name) hash = (hash ^ uint8_t(letter)) * 0x100000001b3;
  return Op{hash};
}

enum class Kind { kEdit = 0, kTemperature = 1, kCut = 2, kMemory = 3 };

using Sequence = std::vector<int32_t>;

struct Step {
  Step(Op op, Kind kind, std::vector<int32_t> ids, std::vector<double> values);

  Op op;
  Kind kind;
  std::vector<int32_t> ids;  // ascending, unless they are sequences
  std::vector<double> values;

  // The runs of `ids` that end in -1. Banned ones are kept for a search from the newest token
  // back: each is its context in reverse, then -1, then its last token, and they are sorted.
  std::vector<Sequence> sequences;
  size_t longest_context = 0;
  TokenSet banned;  // what the step masks whatever came before, if that is all or part of its job
};

struct Plan {
  std::vector<Step> steps;
  std::vector<double> settings;  // [settings_rows, steps, kSettingsPerStep]
  size_t settings_rows = 0;      // 0 if they have several axes, so that each batch brings its own
  size_t reach = 0;              // no step looks at more tokens of the history than these
  bool needs_history = false;

  bool has_memory() const { return !steps.empty() && steps.back().kind == Kind::kMemory; }
};

}  // namespace tokensampler
