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

void make_plan(Plan* place, const std::vector<StepFields>& steps, std::vector<double> settings,
               size_t settings_rows, size_t reach, bool needs_history) {
  if (settings_rows && settings.size() != settings_rows * steps.size() * kSettingsPerStep) {
    throw nb::value_error("the settings do not fit the steps");
  }
  Plan plan = {{}, std::move(settings), settings_rows, reach, needs_history};
  for (const auto& [name, kind, ids, values] : steps) {
    plan.steps.emplace_back(named(name), Kind(kind), ids, values);
  }
  new (place) Plan(std::move(plan));
}

// Each row's token and status. Those of a row by itself are NumPy scalars, which cost less.
class Drawn {
 public:
  explicit Drawn(Job& job) : job_(job) {
    const Scores& scores = job.batch.scores;
    job.outcome.token = &token_, job.outcome.status = &status_;
    if (scores.rank == 1) return;
    tokens_ = new_array(scores.rank - 1, scores.shape, job.outcome.token);
    if (scores.rows() > 1) make_statuses();
  }

  void run(nb::handle on_fault) {
    {
      const nb::gil_scoped_release unlocked;
      tokensampler::run(job_);
    }
    const uint8_t* const status = job_.outcome.status;
    const bool is_sound =
        std::all_of(status, status + job_.batch.scores.rows(), std::logical_not());
    if (!is_sound && !on_fault.is_none()) on_fault(statuses());
  }

  nb::object tokens() const { return tokens_ ? tokens_ : new_scalar(token_); }

  nb::object statuses() {
    if (!tokens_) return new_scalar(status_);
    if (!statuses_)
      make_statuses(), std::fill_n(job_.outcome.status, job_.batch.scores.rows(), status_);
    return statuses_;
  }

 private:
  void make_statuses() {
    statuses_ = new_array(job_.batch.scores.rank - 1, job_.batch.scores.shape, job_.outcome.status);
  }

  Job& job_;
  nb::object tokens_, statuses_;
  int64_t token_ = 0;
  uint8_t status_ = 0;
};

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

nb::object run_call(nb::handle plans, nb::handle scores, bool is_read, nb::handle seed,
                    nb::handle stream, nb::handle position, nb::handle generated, nb::handle tokens,
                    nb::handle mask, nb::handle state, nb::handle want, nb::handle on_fault,
                    nb::handle settings, nb::handle given, const std::optional<Tokens>& drafts) {
  Job job;
  job.batch.drafts = drafts ? &*drafts : nullptr;
  Arguments read(job.batch, !settings.is_none());
  if (!(read.scores(scores, is_read) && read.plans(plans, settings) &&
        read.keys(seed, stream, position, generated) && read.mask(mask) && read.state(state) &&
        read.given(given) && read.tokens(tokens))) {
    return nb::none();
  }
  Result result(job.batch.scores, job.outcome);
  if (read.has_memory()) result.add(TS_NAME("state"), job.outcome.state);
  if (!want.is_none()) result.add_wanted(want);
  Drawn drawn(job);
  drawn.run(on_fault);
  result.object.attr(TS_NAME("token")) = drawn.tokens();
  result.object.attr(TS_NAME("status")) = drawn.statuses();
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

// `run_call` at the next position, for the tokens alone.
nb::object run_next(Position& position, nb::handle plan, nb::handle scores, bool is_read,
                    uint64_t seed, nb::handle tokens, nb::handle mask, nb::handle on_fault) {
  Job job;
  Arguments read(job.batch, false);
  if (!(read.scores(scores, is_read) && read.plans(plan, nb::none()) && !read.has_memory() &&
        read.mask(mask) && read.tokens(tokens))) {
    return nb::none();
  }
  Drawn drawn(job);
  job.batch.seeds.all = seed, job.batch.number_streams = true;
  job.batch.positions.all = job.batch.generated.all = position.take();
  try {
    drawn.run(on_fault);
  } catch (...) {
    position.give_back(job.batch.positions.all);
    throw;
  }
  return drawn.tokens();
}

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
      .def("run", &run_next, "plan"_a, "scores"_a.none(), "is_read"_a, "seed"_a, "tokens"_a.none(),
           "mask"_a.none(), "on_fault"_a,
           "The tokens of `run` at the next position, or None, with no position used, as there.")
      .def_prop_rw(
          "next", [](const Position& position) { return position.next.load(); },
          [](Position& position, uint64_t next) { position.next = next; });
  module.def(
      "run", &run_call, "plans"_a, "scores"_a.none(), "is_read"_a, "seed"_a.none(),
      "stream"_a.none(), "position"_a.none(), "generated"_a.none(), "tokens"_a.none(),
      "mask"_a.none(), "state"_a.none(), "want"_a.none(), "on_fault"_a.none(),
      "settings"_a = nb::none(), "given"_a = nb::none(), "drafts"_a = nb::none(),
      nb::sig("def run(plans: Plan | collections.abc.Sequence[Plan | None], scores: object, "
              "is_read: bool, seed: object, stream: object, position: object, generated: object, "
              "tokens: object, mask: object, state: object, want: tokensampler.plan.Want | None, "
              "on_fault: collections.abc.Callable[[numpy.typing.NDArray[numpy.uint8]], None] "
              "| None, settings: object = None, given: object = None, "
              "drafts: collections.abc.Sequence[int] | None = None) "
              "-> tokensampler.plan.Outcome | None"),
      "Draw for each row, or give None if some argument has to be lowered to a table first.\n\n"
      "With `is_read`, uint16 scores are bfloat16. With `settings`, the arguments are the tables\n"
      "of a Batch. A row whose plan is None is left out. `on_fault` gets the status if any row\n"
      "is flagged.");
}

}  // namespace tokensampler
