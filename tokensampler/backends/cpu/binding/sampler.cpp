#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "binding/buffer.h"
#include "core/job.h"

namespace tokensampler {
namespace {

using StepFields = std::tuple<int, std::vector<int32_t>, std::vector<double>>;

struct Plan {
  std::vector<Step> steps;
  std::vector<double> settings;  // empty if they differ from row to row

  Plan(const std::vector<StepFields>& fields, const std::vector<double>& shared)
      : settings(shared) {
    for (const auto& [op, ids, values] : fields) steps.emplace_back(Op(op), ids, values);
  }
};

template <class T>
Table<T> table(const Buffer& buffer, size_t rows) {
  if (buffer.rank() == 0 || rows == 0) return {};
  const size_t entries = buffer.extent(0);
  if (entries == 0 || rows % entries) throw nb::value_error("a table does not fit the rows");
  return {buffer.items<T>(buffer.count()), entries, buffer.count() / entries};
}

// Takes a plan.Batch and fills a plan.Outcome.
void run_batch(const Plan& plan, nb::handle batch, nb::handle outcome) {
  const auto input = [&](const char* name) { return Buffer(batch.attr(name), Buffer::kInput); };
  const auto output = [&](const char* name) { return Buffer(outcome.attr(name), Buffer::kOutput); };
  const Buffer scores(batch.attr("scores"), Buffer::kAnyStrides),
      settings = input("settings"), keys = input("keys"), history = input("history"),
      mask = input("mask"), state = input("state");
  const Buffer token = output("token"), status = output("status"), next = output("state"),
               mass = output("mass"), weight = output("weight"), cut = output("cut"),
               top_ids = output("top_ids"), top_weights = output("top_weights"),
               weights = output("weights"), edited = output("scores"),
               temperature = output("temperature");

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

// Draws with the plan's own settings, a seed and a position, and streams 0, 1, 2, ... Returns each
// row's status as bytes, or None if all rows are sound.
nb::object sample(const Plan& plan, nb::handle array, std::tuple<uint64_t, uint64_t> seed_position,
                  nb::handle ids) {
  if (plan.settings.size() != plan.steps.size() * kSettingsPerStep) {
    throw nb::value_error("this plan has settings for each row");
  }
  const Buffer scores(array, Buffer::kAnyStrides), tokens(ids, Buffer::kOutput);
  const uint64_t key[] = {std::get<0>(seed_position), 0, std::get<1>(seed_position)};
  Job job = {plan.steps, {}, {}};
  job.batch.scores = scores.scores();
  job.batch.settings = {plan.settings.data(), 1, plan.settings.size()};
  job.batch.keys = {key, 1, 3};
  job.batch.number_streams = true;
  std::string status(job.batch.scores.rows(), '\0');  // short strings take no allocation
  job.outcome.token = tokens.items<int64_t>(status.size());
  job.outcome.status = reinterpret_cast<uint8_t*>(status.data());
  {
    const nb::gil_scoped_release unlocked;
    run(job);
  }
  if (status.find_first_not_of('\0') == status.npos) return nb::none();
  return nb::bytes(status.data(), status.size());
}

}  // namespace

void bind_sampler(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<const std::vector<StepFields>&, const std::vector<double>&>())
      .def("run", &run_batch)
      .def("sample", &sample);
}

}  // namespace tokensampler
