#include "core/job.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <stdexcept>
#include <utility>

#include "core/threads.h"

namespace tokensampler {
namespace {

// Leaves the History as it found it.
void run_drafts(const Job& job) {
  const Tokens& drafts = *job.batch.drafts;
  const size_t rows = job.batch.scores.rows();
  History* const history = job.batch.pasts.all.history;
  if (!history || drafts.size() + 1 != rows) throw std::invalid_argument("drafts do not fit");
  const auto restore = [size = history->tokens().size()](History* own) { own->truncate(size); };
  const std::unique_ptr<History, decltype(restore)> restored(history, restore);
  const StandardFloats floats;
  std::fill_n(job.outcome.token, rows, -1);
  std::fill_n(job.outcome.status, rows, 0);
  for (size_t row = 0; row < rows; ++row) {
    Inputs inputs = job.batch.inputs(row, rows);
    inputs.position += row, inputs.generated += row;
    if (row > 0 && job.outcome.state) inputs.state = job.outcome.state[row - 1];
    TS_BEST(run_row)(job, row, inputs);
    if (row == drafts.size() || job.outcome.token[row] != drafts[row]) break;
    history->append(drafts[row]);
  }
}

}  // namespace

Step::Step(Op step_op, Kind step_kind, std::vector<int32_t> token_ids, std::vector<double> amounts)
    : op(step_op), kind(step_kind), ids(std::move(token_ids)), values(std::move(amounts)) {
  for (auto start = ids.begin(), end = start; end != ids.end(); ++end) {
    if (*end < 0) sequences.emplace_back(start, end), start = end + 1;
  }
  const auto bans = [](double value) { return std::isinf(value); };
  if (op == named("bias") && std::all_of(values.begin(), values.end(), bans)) {
    for (const int32_t token : ids) banned.add(token);
  }
  if (op != named("banned_sequences")) return;
  ids = std::vector<int32_t>();  // they can be millions, and only the sequences are read
  for (Sequence& key : std::exchange(sequences, {})) {
    const int32_t last = key.back();
    if (key.size() == 1) {
      banned.add(last);
      continue;
    }
    longest_context = std::max(longest_context, key.size() - 1);
    std::reverse(key.begin(), key.end() - 1);
    key.reserve(key.size() + 1), key.insert(key.end() - 1, -1);
    sequences.push_back(std::move(key));
  }
  std::sort(sequences.begin(), sequences.end());
}

Inputs Batch::inputs(size_t row, size_t rows) const {
  const Plan* const plan = plans.at(row, rows);
  const double* const own = settings.at(row, rows);
  return {plan,
          own || !plan ? own : plan->settings.data(),
          seeds.at(row, rows),
          number_streams ? row : streams.at(row, rows),
          positions.at(row, rows),
          generated.at(row, rows),
          pasts.at(row, rows),
          masks.at(row, rows),
          states.at(row, rows),
          given.at(row, rows)};
}

void run(const Job& job) {
  const Scores& scores = job.batch.scores;
  if (scores.width() == 0 || scores.width() >= kVocabularyLimit) {
    throw std::invalid_argument("a row must have 1 to 2^24 - 1 scores");
  }
  if (job.batch.drafts) return run_drafts(job);
  parallel_for(scores.rows(), scores.width(),
               [&](size_t begin, size_t end) { TS_BEST(run_rows)(job, begin, end); });
}

}  // namespace tokensampler
