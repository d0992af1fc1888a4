// A batch and an outcome, as in plan.py.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "core/history.h"
#include "core/isa.h"
#include "core/plan.h"
#include "core/scores.h"

namespace tokensampler {

enum Status : uint8_t { kNan = 1, kInfinite = 2, kEmpty = 4 };

constexpr double kNoState = std::numeric_limits<double>::quiet_NaN();

// The tokens before a draw: a History, or else an array in which negative ids are padding.
struct Past {
  History* history = nullptr;
  const int64_t* tokens = nullptr;
  size_t length = 0;
};

struct Bitmask {
  bool given = false;
  const int32_t* words = nullptr;
  size_t count = 0;
};

// All that one row's draw depends on, besides its scores.
struct Inputs {
  const Plan* plan;
  const double* settings;
  uint64_t seed, stream, position;
  uint64_t generated;  // how many of the last tokens are not the prompt's
  Past past;
  Bitmask mask;
  double state;   // kNoState at the start of a sequence
  int64_t given;  // the token to report on and to learn from, or -1 for the one drawn
};

// One value for all rows, or `each` for as many equal runs of rows.
template <class T>
struct Column {
  T all = {};
  std::vector<T> each = {};

  const T& at(size_t row, size_t rows) const {
    return each.empty() ? all : each[row / (rows / each.size())];
  }
};

struct Batch {
  Scores scores;
  Column<const Plan*> plans;       // null for a row that is left out
  Column<const double*> settings;  // null for the plan's own
  Column<uint64_t> seeds, streams, positions, generated;
  bool number_streams = false;  // each row's number is its stream
  Column<Past> pasts;           // no two rows may share a History, except under `drafts`
  Column<Bitmask> masks;
  Column<double> states = {kNoState};
  Column<int64_t> given = {-1};

  // If set, the rows are successive positions of one sequence, whose past is a History. Row i + 1
  // is drawn only if row i gave drafts[i]; a row that is not drawn gets token -1.
  const Tokens* drafts = nullptr;

  Inputs inputs(size_t row, size_t rows) const;
};

// What is not wanted is null.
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
  double *temperature = nullptr, *surprise = nullptr, *entropy = nullptr;
  int64_t* kept = nullptr;

  bool is_token_only() const { return !(mass || top || weights || scores || surprise || kept); }
};

struct Job {
  Batch batch;
  Outcome outcome;
};

void run(const Job& job);

TS_DECLARE(void run_rows(const Job& job, size_t begin, size_t end))
TS_DECLARE(void run_row(const Job& job, size_t number, const Inputs& inputs))

}  // namespace tokensampler
