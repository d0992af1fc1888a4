// A plan, a batch and an outcome, as in plan.py. Nothing in core/ knows Python.
#pragma once

#include <cstdint>
#include <vector>

#include "core/isa.h"
#include "core/scores.h"

namespace tokensampler {

constexpr size_t kVocabularyLimit = size_t{1} << 24;  // exclusive
constexpr size_t kSettingsPerStep = 5;

enum class Op {
  kVocabSize,
  kBias,
  kAllow,
  kRepetitionPenalty,
  kPresencePenalty,
  kFrequencyPenalty,
  kDry,
  kTemperature,
  kDynamicTemperature,
  kTopK,
  kTopP,
  kMinP,
  kTypical,
  kEpsilon,
  kEta,
  kTopH,
  kTopNSigma,
  kXtc,
  kMirostat,
  kAdaptiveP,
};

enum Status : uint8_t { kNan = 1, kInfinite = 2, kEmpty = 4 };

struct Step {
  Step(Op op, std::vector<int32_t> ids, std::vector<double> values);

  Op op;
  std::vector<int32_t> ids;  // ascending
  std::vector<double> values;
  std::vector<std::vector<int32_t>> breakers;  // DRY's, sorted
};

// Row r of n takes entry r * entries / n. A table without entries is absent.
template <class T>
struct Table {
  const T* data = nullptr;
  size_t entries = 0, width = 0;

  const T* entry(size_t row, size_t rows) const {
    return entries > 1 ? data + row / (rows / entries) * width : data;
  }
};

struct Batch {
  Scores scores;
  Table<double> settings;
  Table<uint64_t> keys;  // seed, stream, position
  Table<int64_t> history;
  Table<int32_t> mask;
  Table<double> state;
  bool number_streams = false;  // add each row's number to its stream
};

// What is not wanted is null. Padding is in place already.
struct Outcome {
  int64_t* token = nullptr;
  uint8_t* status = nullptr;
  double* state = nullptr;
  uint64_t *mass = nullptr, *weight = nullptr;
  int64_t* cut = nullptr;
  size_t top = 0;
  int64_t* top_ids = nullptr;
  uint64_t *top_weights = nullptr, *weights = nullptr;
  float* scores = nullptr;
  double* temperature = nullptr;
};

struct Job {
  const std::vector<Step>& steps;
  Batch batch;
  Outcome outcome;
};

void run(const Job& job);

TS_DECLARE(void run_rows(const Job& job, size_t begin, size_t end))

}  // namespace tokensampler
