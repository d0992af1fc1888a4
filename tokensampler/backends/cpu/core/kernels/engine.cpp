// A plan applied to rows: reference/run.py.

#include "core/job.h"
#include "core/kernels/controls.h"
#include "core/kernels/cuts.h"
#include "core/kernels/draw.h"
#include "core/kernels/memory.h"
#include "core/kernels/report.h"

namespace tokensampler::TS_ISA {
namespace {

// Whether the row has no distribution. Edits can cause or cure that; other steps cannot run.
uint8_t fault(Row& row) {
  return row.top() == kInfinity ? kInfinite : row.top() == -kInfinity ? kEmpty : 0;
}

Key key_of(const Inputs& inputs) { return {inputs.seed, inputs.stream, inputs.position}; }

// The draw, if it is all that the outcome needs of the row after this step.
std::optional<ComingDraw> draw_after(size_t step, const Inputs& inputs, const Outcome& outcome,
                                     double temperature) {
  if (!outcome.is_token_only()) return std::nullopt;
  while (++step < inputs.plan->steps.size()) {
    const double value = inputs.settings[step * kSettingsPerStep];
    if (inputs.plan->steps[step].op != named("temperature") || value == 0) return std::nullopt;
    temperature = limit_factor(temperature * value);
  }
  return ComingDraw{key_of(inputs), temperature};
}

// `s` holds the step's settings, in the order that operations.py gives.
void apply(Workspace& work, size_t number, const Inputs& in, const Outcome& outcome) {
  const Step& step = in.plan->steps[number];
  const double* const s = in.settings + number * kSettingsPerStep;
  switch (step.op) {
    case named("bias"): return bias(work.row, step);
    case named("allow"): return allow(work.row, step);
    case named("repetition_penalty"):
      return repetition_penalty(work, in, s[0], {s[1], s[2] != 0}, s[3] != 0);
    case named("presence_penalty"): return count_penalty(work, in, s[0], {s[1], s[2] != 0}, false);
    case named("frequency_penalty"): return count_penalty(work, in, s[0], {s[1], s[2] != 0}, true);
    case named("dry"): return dry(work, in, s, step);
    case named("banned_sequences"): return banned_sequences(work, in, step);
    case named("no_repeat_ngram"): return no_repeat_ngram(work, in, s[0], {s[1]});
    case named("min_tokens"): return min_tokens(work, in, s[0], step);
    case named("thinking_budget"): return thinking_budget(work, in, s[0], step);
    case named("temperature"): return temperature(work, s[0]);
    case named("dynamic_temperature"): return dynamic_temperature(work, s[0], s[1], s[2]);
    case named("top_p"): {  // the one cut that looks ahead to the draw
      const std::optional<ComingDraw> draw = draw_after(number, in, outcome, work.row.temperature);
      return top_p(work, s[0], s[1], s[2] != 0, draw ? &*draw : nullptr);
    }
    case named("vocab_size"):  // applied as the row is opened
    case named("mirostat"):    // these two are part of the draw
    case named("adaptive_p"): return;
    default: return apply_cut(work, step, s, key_of(in));
  }
}

// Draws, through the last step if that has memory.
int32_t finish(Workspace& work, const Inputs& inputs, double& state) {
  if (!inputs.plan->has_memory()) return fault(work.row) ? 0 : draw(work, key_of(inputs));
  const std::vector<Step>& steps = inputs.plan->steps;
  const double* s = inputs.settings + (steps.size() - 1) * kSettingsPerStep;
  const bool is_mirostat = steps.back().op == named("mirostat");
  if (std::isnan(state)) state = (is_mirostat ? 2 : 1) * s[0];
  if (fault(work.row)) return 0;
  return (is_mirostat ? mirostat : adaptive_p)(work, s[0], s[1], key_of(inputs), inputs.given,
                                               state);
}

void sample(Workspace& work, const Outcome& outcome, size_t number, RowView view,
            const Inputs& inputs) {
  const std::vector<Step>& steps = inputs.plan->steps;
  const size_t width = view.size;
  if (!steps.empty() && steps[0].op == named("vocab_size")) {
    view.size = size_t(std::min(inputs.settings[0], double(view.size)));
  }
  Row& row = work.row;
  work.start(view.size, inputs.past.length);
  uint8_t status = row.open(view) ? kNan : 0;
  if (inputs.mask.given) row.apply_mask(inputs.mask);
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].kind != Kind::kEdit && steps[i].kind != Kind::kMemory && fault(row)) break;
    apply(work, i, inputs, outcome);
  }

  double state = inputs.state;
  int32_t token = finish(work, inputs, state);
  status |= fault(row);
  if (status & kInfinite) token = best_token(row).id, keep_only(row, {kInfinity, token});
  report_scores(row, outcome, number, width);
  // An empty row has no distribution to report, so give its stand-in token all the mass.
  if (fault(row)) keep_only(row, {0, token});
  outcome.token[number] = token;
  outcome.status[number] = status;
  if (outcome.state) outcome.state[number] = state;
  report_weights(work, outcome, number, width, inputs.given < 0 ? token : inputs.given);
}

// Another thread is writing to the scores or the mask, so draw from a copy that it cannot reach.
void sample_a_copy(Workspace& work, const Outcome& outcome, size_t number, RowView view,
                   Inputs inputs) {
  const Source source(view);
  std::vector<float> scores(view.size);
  for (size_t i = 0; i < view.size; ++i) scores[i] = source.at(i);
  const std::vector<int32_t> words(inputs.mask.words, inputs.mask.words + inputs.mask.count);
  inputs.mask.words = words.data();
  view = {reinterpret_cast<const char*>(scores.data()), Format::kFloat32, view.size, sizeof(float)};
  sample(work, outcome, number, view, inputs);
}

void run_with(Workspace& work, const Job& job, size_t number, const Inputs& inputs) {
  if (!inputs.plan) return void(job.outcome.token[number] = job.outcome.status[number] = 0);
  const RowView view = job.batch.scores.row(number);
  try {
    sample(work, job.outcome, number, view, inputs);
  } catch (const ScoresChanged&) {
    sample_a_copy(work, job.outcome, number, view, inputs);
  }
}

}  // namespace

void run_row(const Job& job, size_t number, const Inputs& inputs) {
  run_with(*BorrowedWorkspace(), job, number, inputs);
}

void run_rows(const Job& job, size_t begin, size_t end) {
  const BorrowedWorkspace work;
  const size_t rows = job.batch.scores.rows();
  for (size_t number = begin; number < end; ++number) {
    run_with(*work, job, number, job.batch.inputs(number, rows));
  }
}

}  // namespace tokensampler::TS_ISA
