// A plan applied to rows: reference/run.py.

#include "core/job.h"
#include "core/kernels/cuts.h"
#include "core/kernels/draw.h"
#include "core/kernels/edits.h"
#include "core/kernels/memory.h"
#include "core/kernels/report.h"

namespace tokensampler::TS_ISA {
namespace {

// Whether the row has no distribution. Edits can cause or cure that; other steps cannot run.
uint8_t fault(const Row& row) {
  return row.top() == kInfinity ? kInfinite : row.top() == -kInfinity ? kEmpty : 0;
}

void apply(Workspace& work, const Step& step, const double* s, History history, Key key) {
  switch (step.op) {
    case Op::kBias: return bias(work.row, step);
    case Op::kAllow: return allow(work.row, step);
    case Op::kRepetitionPenalty: return repetition_penalty(work, history, s[0], s[1]);
    case Op::kPresencePenalty: return count_penalty(work, history, s[0], s[1], false);
    case Op::kFrequencyPenalty: return count_penalty(work, history, s[0], s[1], true);
    case Op::kDry: return dry(work, history, s, step);
    case Op::kTemperature: return temperature(work, s[0]);
    case Op::kDynamicTemperature: return dynamic_temperature(work, s[0], s[1], s[2]);
    case Op::kTopK: return s[0] > 0 ? keep_best(work, s[0], s[1] != 0) : void();
    case Op::kTopP: return top_p(work, s[0], s[1], s[2] != 0);
    case Op::kMinP: return min_p(work, s[0], s[1]);
    case Op::kTypical: return typical(work, s[0], s[1], s[2] != 0);
    case Op::kEpsilon: return epsilon(work, s[0], s[1]);
    case Op::kEta: return eta(work, s[0], s[1]);
    case Op::kTopH: return top_h(work, s[0]);
    case Op::kTopNSigma: return top_n_sigma(work, s[0]);
    case Op::kXtc: return xtc(work, s, step, key);
    case Op::kVocabSize:  // applied as the row is opened
    case Op::kMirostat:   // these two are part of the draw
    case Op::kAdaptiveP: return;
  }
}

// Draws, through the last step if that has memory.
int32_t finish(Workspace& work, const Job& job, size_t number, const double* settings, Key key) {
  if (job.steps.empty() || job.steps.back().op < Op::kMirostat) {
    return fault(work.row) ? 0 : draw(work, key);
  }
  const double* s = settings + (job.steps.size() - 1) * kSettingsPerStep;
  const bool is_mirostat = job.steps.back().op == Op::kMirostat;
  const Table<double>& before = job.batch.state;
  double& state = job.outcome.state[number];
  state = before.entries ? *before.entry(number, job.batch.scores.rows())
                         : (is_mirostat ? 2 : 1) * s[0];
  if (fault(work.row)) return 0;
  return (is_mirostat ? mirostat : adaptive_p)(work, s[0], s[1], key, state);
}

void run_row(Workspace& work, const Job& job, size_t number, size_t rows) {
  const Batch& batch = job.batch;
  const double* settings = batch.settings.entry(number, rows);
  const uint64_t* parts = batch.keys.entry(number, rows);
  const Key key = {parts[0], parts[1] + (batch.number_streams ? number : 0), parts[2]};
  const History history = {batch.history.entry(number, rows), batch.history.width};

  Row& row = work.row;
  RowView view = batch.scores.row(number);
  if (!job.steps.empty() && job.steps[0].op == Op::kVocabSize) {
    view.size = size_t(std::min(settings[0], double(view.size)));
  }
  uint8_t status = row.open(view) ? kNan : 0;
  if (batch.mask.entries) row.apply_mask(batch.mask.entry(number, rows), batch.mask.width);
  for (size_t i = 0; i < job.steps.size(); ++i) {
    if (job.steps[i].op >= Op::kTemperature && fault(row)) break;
    apply(work, job.steps[i], settings + i * kSettingsPerStep, history, key);
  }

  const Outcome& outcome = job.outcome;
  int32_t token = finish(work, job, number, settings, key);
  status |= fault(row);
  if (status & kInfinite) token = best_token(row).id, keep_only(row, {kInfinity, token});
  report_scores(row, outcome, number, batch.scores.width());
  if (fault(row)) keep_only(row, {0, token});  // so that the forced token has all the mass
  outcome.token[number] = token;
  outcome.status[number] = status;
  report_weights(work, outcome, number, batch.scores.width());
}

}  // namespace

void run_rows(const Job& job, size_t begin, size_t end) {
  const BorrowedWorkspace work;
  const size_t rows = job.batch.scores.rows();
  for (size_t number = begin; number < end; ++number) run_row(*work, job, number, rows);
}

}  // namespace tokensampler::TS_ISA
