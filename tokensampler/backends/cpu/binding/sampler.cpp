// The one way in to the sampler's kernels.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>

#include "binding/arguments.h"

namespace tokensampler {
namespace {

using namespace nb::literals;
using StepFields = std::tuple<std::string, int, std::vector<int32_t>, std::vector<double>>;

// These live as long as the process.
PyTypeObject* outcome_type;
PyObject* no_arguments;

void make_plan(Plan* place, std::vector<StepFields> steps, std::vector<double> settings,
               size_t settings_rows, size_t reach, bool needs_history) {
  if (settings_rows && settings.size() != settings_rows * steps.size() * kSettingsPerStep) {
    throw nb::value_error("the settings do not fit the steps");
  }
  Plan plan = {{}, std::move(settings), settings_rows, reach, needs_history};
  for (auto& [name, kind, ids, values] : steps) {
    plan.steps.emplace_back(named(name), Kind(kind), std::move(ids), std::move(values));
  }
  new (place) Plan(std::move(plan));
}

// A plan.Outcome, and the places in it that the kernels fill.
class Result {
 public:
  Result(const Scores& scores, Outcome& places)
      : object(owned(outcome_type->tp_new(outcome_type, no_arguments, nullptr))),
        scores_(scores),
        places_(places) {}

  // An array with the leading shape of the scores, and then this many items if that is not 0.
  template <class T>
  void add(nb::handle name, T*& items, size_t each = 0) {
    npy_intp shape[NPY_MAXDIMS];
    *std::copy_n(scores_.shape, scores_.rank - 1, shape) = each;
    object.attr(name) = new_array(scores_.rank - !each, shape, items);
  }

  void add_wanted(nb::handle want) {
    const auto wants = [=](nb::handle name) { return want.attr(name).is(Py_True); };
    if (wants(TS_NAME("mass"))) {
      add(TS_NAME("mass"), places_.mass);
      add(TS_NAME("weight"), places_.weight);
      add(TS_NAME("cut"), places_.cut);
    }
    if ((places_.top = nb::cast<size_t>(want.attr(TS_NAME("top"))))) {
      add(TS_NAME("top_ids"), places_.top_ids, places_.top);
      add(TS_NAME("top_weights"), places_.top_weights, places_.top);
    }
    if (wants(TS_NAME("weights"))) add(TS_NAME("weights"), places_.weights, scores_.width());
    if (wants(TS_NAME("scores"))) {
      add(TS_NAME("scores"), places_.scores, scores_.width());
      add(TS_NAME("temperature"), places_.temperature);
    }
    if (wants(TS_NAME("surprise"))) add(TS_NAME("surprise"), places_.surprise);
    if (wants(TS_NAME("spread"))) {
      add(TS_NAME("entropy"), places_.entropy);
      add(TS_NAME("kept"), places_.kept);
    }
  }

  const nb::object object;

 private:
  const Scores& scores_;
  Outcome& places_;
};

nb::object run_call(nb::handle plans, nb::handle scores, nb::handle seed, nb::handle stream,
                    nb::handle position, nb::handle generated, nb::handle tokens, nb::handle mask,
                    nb::handle state, nb::handle want, nb::handle on_fault, nb::handle settings,
                    nb::handle given, const std::optional<Tokens>& drafts) {
  Job job;
  job.batch.drafts = drafts ? &*drafts : nullptr;
  Arguments read(job.batch, !settings.is_none());
  if (!(read.scores(scores) && read.plans(plans, settings) &&
        read.keys(seed, stream, position, generated) && read.mask(mask) && read.state(state) &&
        read.given(given) && read.tokens(tokens))) {
    return nb::none();
  }
  Result result(job.batch.scores, job.outcome);
  if (read.has_memory()) result.add(TS_NAME("state"), job.outcome.state);
  if (!want.is_none()) result.add_wanted(want);

  // The token and status of a row by itself are NumPy scalars, which cost less than arrays.
  const bool is_alone = job.batch.scores.rank == 1;
  int64_t token = 0;
  uint8_t status = 0;
  job.outcome.token = &token, job.outcome.status = &status;
  if (!is_alone) {
    result.add(TS_NAME("token"), job.outcome.token);
    result.add(TS_NAME("status"), job.outcome.status);
  }
  {
    const nb::gil_scoped_release unlocked;
    run(job);
  }
  if (is_alone) {
    result.object.attr(TS_NAME("token")) = new_scalar(token);
    result.object.attr(TS_NAME("status")) = new_scalar(status);
  }
  const uint8_t* const flags = job.outcome.status;
  const bool is_sound = std::all_of(flags, flags + job.batch.scores.rows(), std::logical_not());
  if (!is_sound && !on_fault.is_none()) on_fault(result.object.attr(TS_NAME("status")));
  return result.object;
}

// A sampler's position. Threads can share it, for less than a Python lock costs.
struct Position {
  std::atomic<uint64_t> next{0};

  uint64_t take() { return next++; }

  // Undoes take(), unless another thread has moved on.
  void give_back(uint64_t position) {
    uint64_t expected = position + 1;
    next.compare_exchange_strong(expected, position);
  }
};

}  // namespace

void bind_sampler(nb::module_& module) {
  nb::object type = nb::module_::import_("tokensampler.plan").attr("Outcome");
  outcome_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  no_arguments = PyTuple_New(0);

  nb::class_<Plan>(module, "Plan", "A plan.Plan, converted once.")
      .def("__init__", &make_plan, "steps"_a, "settings"_a, "settings_rows"_a, "reach"_a,
           "needs_history"_a);
  nb::class_<Position>(module, "Position")
      .def(nb::init<>())
      .def("take", &Position::take)
      .def("give_back", &Position::give_back)
      .def_prop_rw(
          "next", [](const Position& position) { return position.next.load(); },
          [](Position& position, uint64_t next) { position.next = next; });
  module.def(
      "run", &run_call, "plans"_a, "scores"_a, "seed"_a.none(), "stream"_a.none(),
      "position"_a.none(), "generated"_a.none(), "tokens"_a.none(), "mask"_a.none(),
      "state"_a.none(), "want"_a.none(), "on_fault"_a.none(), "settings"_a = nb::none(),
      "given"_a = nb::none(), "drafts"_a = nb::none(),
      nb::sig("def run(plans: Plan | collections.abc.Sequence[Plan | None], scores: object, "
              "seed: object, stream: object, position: object, generated: object, "
              "tokens: object, mask: object, state: object, want: tokensampler.plan.Want | None, "
              "on_fault: collections.abc.Callable[[numpy.typing.NDArray[numpy.uint8]], None] "
              "| None, settings: object = None, given: object = None, "
              "drafts: collections.abc.Sequence[int] | None = None) "
              "-> tokensampler.plan.Outcome | None"),
      "Draw for each row, or give None if some argument has to be lowered to a table first.\n\n"
      "uint16 scores are bfloat16. With `settings`, the arguments are the tables of a Batch. A\n"
      "row whose plan is None is left out. `on_fault` gets the status if any row is flagged.");
}

}  // namespace tokensampler
