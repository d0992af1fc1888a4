#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding/buffer.h"
#include "binding/plan.h"

namespace tokensampler {
namespace {

using StepFields = std::tuple<int, std::vector<int32_t>, std::vector<double>>;

Plan make_plan(const std::vector<StepFields>& steps, const std::vector<double>& settings) {
  Plan plan = {{}, settings};
  for (const auto& [op, ids, values] : steps) plan.steps.emplace_back(Op(op), ids, values);
  return plan;
}

template <class T>
Table<T> table(const Buffer& buffer, size_t rows) {
  if (buffer.rank() == 0 || rows == 0) return {};
  const size_t entries = buffer.extent(0);
  if (entries == 0 || rows % entries) throw nb::value_error("a table does not fit the rows");
  return {buffer.items<T>(buffer.count()), entries, buffer.count() / entries};
}

// Takes the fields of a plan.Batch and fills those of a plan.Outcome, each in their order.
void run_batch(const Plan& plan, nb::tuple batch, nb::tuple outcome) {
  if (batch.size() != 6 || outcome.size() != 11) throw nb::value_error("a field is missing");
  const auto input = [&](int field) { return Buffer(batch[field], Buffer::kInput); };
  const auto output = [&](int field) { return Buffer(outcome[field], Buffer::kOutput); };
  const Buffer scores(batch[0], Buffer::kAnyStrides),
      settings = input(1), keys = input(2), history = input(3), mask = input(4), state = input(5);
  const Buffer token = output(0), status = output(1), next = output(2), mass = output(3),
               weight = output(4), cut = output(5), top_ids = output(6), top_weights = output(7),
               weights = output(8), edited = output(9), temperature = output(10);

  const Scores view = scores.scores();
  const size_t rows = view.rows(), all = rows * view.width();
  const size_t top = rows ? top_ids.count() / rows : 0;
  const Job job = {
      plan.steps,
      {view, table<double>(settings, rows), table<uint64_t>(keys, rows),
       table<int64_t>(history, rows), table<int32_t>(mask, rows), table<double>(state, rows)},
      {token.items<int64_t>(rows), status.items<uint8_t>(rows), next.items<double>(rows),
       mass.items<uint64_t>(rows), weight.items<uint64_t>(rows), cut.items<int64_t>(rows), top,
       top_ids.items<int64_t>(rows * top), top_weights.items<uint64_t>(rows * top),
       weights.items<uint64_t>(all), edited.items<float>(all), temperature.items<double>(rows)}};
  const nb::gil_scoped_release unlocked;
  run(job);
}

}  // namespace

void bind_sampler(nb::module_& module) {
  nb::class_<Plan>(module, "Plan").def(nb::new_(&make_plan)).def("run", &run_batch);
}

}  // namespace tokensampler
