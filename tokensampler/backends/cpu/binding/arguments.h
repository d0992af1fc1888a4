// A call's arguments as the columns of a Batch.
//
// The usual forms are read as the caller gave them: one value for all rows, or for scores
// [rows, V] a list or an array with one for each. Anything else, right or wrong, does not fit, and
// Python then checks it and lowers it to the tables of plan.Batch, which always fit.
#pragma once

#include <forward_list>
#include <optional>

#include "binding/history.h"
#include "binding/numpy.h"
#include "core/job.h"

namespace tokensampler {

class Arguments {
 public:
  Arguments(Batch& batch, bool are_tables) : batch_(batch), are_tables_(are_tables) {}

  // Each says whether the argument fits. The scores come first, and then the plans.
  bool scores(nb::handle scores);
  bool plans(nb::handle plans, nb::handle settings);
  bool keys(nb::handle seed, nb::handle stream, nb::handle position, nb::handle generated);
  bool tokens(nb::handle tokens);
  bool mask(nb::handle mask);
  bool state(nb::handle state);
  bool given(nb::handle given);

  bool has_memory() const { return has_memory_; }

 private:
  bool fits(size_t entries) const;

  template <class T, class Read>
  bool fill(Column<T>& column, size_t entries, Read read);
  template <class T, class Read>
  bool from_list(Column<T>& column, nb::handle list, Read read);
  template <class T>
  bool integers(Column<T>& column, nb::handle values, uint64_t largest);

  bool past_of(nb::handle tokens, Past& past);
  bool past_of(PyArrayObject* array, size_t row, Past& past);
  template <class Read>
  bool copy_recent(size_t length, Read read, Past& past);
  bool mask_of(PyArrayObject* array, size_t row, Bitmask& mask) const;

  Batch& batch_;
  const bool are_tables_;
  size_t rows_ = 0, reach_ = 0;
  bool has_memory_ = false;

  // These are copies, since another thread may change the caller's arrays and lists while the GIL
  // is released.
  ptrdiff_t shape_[NPY_MAXDIMS], strides_[NPY_MAXDIMS];
  std::vector<nb::object> held_;
  std::forward_list<Tokens> copies_;
  std::forward_list<SharedHistory::Loan> loans_;
};

}  // namespace tokensampler
