#include "binding/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace tokensampler {
namespace {

bool is_list(nb::handle object) {
  return PyList_CheckExact(object.ptr()) || PyTuple_CheckExact(object.ptr());
}
size_t size_of(nb::handle list) { return PySequence_Fast_GET_SIZE(list.ptr()); }

#ifdef Py_GIL_DISABLED
// Another thread may free the item or shorten the list meanwhile. Past the end, this gives None.
nb::object item(nb::handle list, size_t index) {
  if (PyObject* const own = PySequence_GetItem(list.ptr(), index)) return nb::steal(own);
  return PyErr_Clear(), nb::none();
}
#else
nb::handle item(nb::handle list, size_t index) {
  return PySequence_Fast_GET_ITEM(list.ptr(), index);
}
#endif

template <class T>
T load(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Wide enough for any item of either sign.
using Integer = __int128_t;

// A Python or NumPy integer of up to 64 bits. A bool is none.
std::optional<Integer> integer_of(nb::handle object) {
  if (!PyLong_CheckExact(object.ptr())) {
    if (!PyArray_IsScalar(object.ptr(), Integer) || !PyIndex_Check(object.ptr())) return {};
    return integer_of(owned(PyNumber_Index(object.ptr())));
  }
  int overflow;
  const long long value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (!overflow) return value;
  const unsigned long long large = PyLong_AsUnsignedLongLong(object.ptr());
  if (!PyErr_Occurred()) return large;
  return PyErr_Clear(), std::nullopt;
}

bool holds_integers(PyArrayObject* array) {
  return PyArray_ISINTEGER(array) && PyArray_ITEMSIZE(array) >= 4;
}

Integer integer_at(PyArrayObject* array, const char* at) {
  if (PyArray_ITEMSIZE(array) == 4) {
    return PyArray_ISSIGNED(array) ? Integer{load<int32_t>(at)} : Integer{load<uint32_t>(at)};
  }
  return PyArray_ISSIGNED(array) ? Integer{load<int64_t>(at)} : Integer{load<uint64_t>(at)};
}

// An array whose entries have `inner` axes is one entry, or has a further axis of them.
size_t entries_of(PyArrayObject* array, int inner) {
  const int outer = PyArray_NDIM(array) - inner;
  return outer == 0 ? 1 : outer == 1 ? PyArray_DIM(array, 0) : 0;
}

const char* entry(PyArrayObject* array, size_t index) {
  return PyArray_BYTES(array) + (index ? ptrdiff_t(index) * PyArray_STRIDE(array, 0) : 0);
}

size_t last_extent(PyArrayObject* array) { return PyArray_DIM(array, PyArray_NDIM(array) - 1); }
ptrdiff_t last_stride(PyArrayObject* array) {
  return PyArray_STRIDE(array, PyArray_NDIM(array) - 1);
}

bool has_plain_rows(PyArrayObject* array) {
  return PyArray_ISALIGNED(array) &&
         (last_extent(array) < 2 || last_stride(array) == PyArray_ITEMSIZE(array));
}

}  // namespace

bool Arguments::fits(size_t entries) const {
  if (entries <= 1) return entries == 1;
  return are_tables_ ? rows_ % entries == 0 : batch_.scores.rank == 2 && entries == rows_;
}

// read(index, value) fills in one entry, and says whether it fits.
template <class T, class Read>
bool Arguments::fill(Column<T>& column, size_t entries, Read read) {
  if (are_tables_ && rows_ == 0) return true;
  if (!fits(entries)) return false;
  if (entries == 1) return read(0, column.all);
  column.each.resize(entries, column.all);
  for (size_t i = 0; i < entries; ++i) {
    if (!read(i, column.each[i])) return false;
  }
  return true;
}

// None leaves a row with the column's default.
template <class T, class Read>
bool Arguments::from_list(Column<T>& column, nb::handle list, Read read) {
  if (!is_list(list)) return false;
  const nb::handle own = held_.emplace_back(owned(PySequence_Tuple(list.ptr())));
  return fill(column, size_of(own), [&](size_t i, T& value) {
    return item(own, i).is_none() || read(item(own, i), value);
  });
}

template <class T>
bool Arguments::integers(Column<T>& column, nb::handle values, uint64_t largest) {
  const auto take = [=](std::optional<Integer> number, T& value) {
    return number && *number >= 0 && *number <= largest && (value = T(*number), true);
  };
  if (PyArrayObject* const array = as_array(values)) {
    return holds_integers(array) && fill(column, entries_of(array, 0), [&](size_t i, T& value) {
             return take(integer_at(array, entry(array, i)), value);
           });
  }
  if (!is_list(values)) return take(integer_of(values), column.all);
  return fill(column, size_of(values),
              [&](size_t i, T& value) { return take(integer_of(item(values, i)), value); });
}

bool Arguments::scores(nb::handle scores) {
  PyArrayObject* const array = as_array(scores);
  if (!array) return false;
  const int rank = PyArray_NDIM(array), type = PyArray_TYPE(array);
  const bool is_bfloat16 = type == NPY_UINT16;
  if (rank == 0 || (type != NPY_FLOAT32 && type != NPY_FLOAT16 && !is_bfloat16)) return false;
  const Format format = is_bfloat16           ? Format::kBfloat16
                        : type == NPY_FLOAT16 ? Format::kFloat16
                                              : Format::kFloat32;
  std::copy_n(PyArray_DIMS(array), rank, shape_);
  std::copy_n(PyArray_STRIDES(array), rank, strides_);
  batch_.scores = {PyArray_BYTES(array), format, rank, shape_, strides_};
  rows_ = batch_.scores.rows();
  return batch_.scores.width() > 0 && batch_.scores.width() < kVocabularyLimit;
}

bool Arguments::plans(nb::handle plans, nb::handle settings) {
  const auto take = [&](nb::handle object, const Plan*& plan) {
    plan = nb::cast<const Plan*>(object);
    reach_ = std::max(reach_, plan->reach), has_memory_ |= plan->has_memory();
    return plan->settings_rows == 1;
  };
  if (is_list(plans)) return from_list(batch_.plans, plans, take);
  if (take(plans, batch_.plans.all) && !are_tables_) return true;

  const Plan& plan = *batch_.plans.all;
  const size_t width = plan.steps.size() * kSettingsPerStep;
  const double* table = plan.settings.data();
  size_t entries = plan.settings_rows;
  if (are_tables_) {
    PyArrayObject* const array = as_array(settings);
    if (!array || PyArray_TYPE(array) != NPY_FLOAT64 || !PyArray_ISCARRAY_RO(array)) return false;
    table = static_cast<const double*>(PyArray_DATA(array)), entries = entries_of(array, 2);
    if (size_t(PyArray_SIZE(array)) != entries * width) return false;
  }
  return fill(batch_.settings, entries,
              [=](size_t i, const double*& own) { return own = table + i * width, true; });
}

bool Arguments::keys(nb::handle seed, nb::handle stream, nb::handle position,
                     nb::handle generated) {
  if (!integers(batch_.seeds, seed, UINT64_MAX)) return false;
  if (!integers(batch_.positions, position, UINT64_MAX)) return false;
  if (generated.is_none()) {
    batch_.generated = batch_.positions;
  } else if (!integers(batch_.generated, generated, UINT64_MAX)) {
    return false;
  }
  if (!stream.is_none()) return integers(batch_.streams, stream, UINT32_MAX);
  batch_.number_streams = batch_.seeds.each.empty() && batch_.positions.each.empty();
  return true;
}

// Copies only as many of the last tokens as some step looks at, and always checks the last.
template <class Read>
bool Arguments::copy_recent(size_t length, Read read, Past& past) {
  Tokens& recent = copies_.emplace_front();
  const size_t wanted = std::min(std::max(reach_, size_t{1}), length);
  recent.reserve(wanted);
  while (length > 0 && recent.size() < wanted) {
    const std::optional<Integer> token = read(--length);
    if (!token || *token > INT64_MAX) return false;
    if (*token >= 0) recent.push_back(int64_t(*token));
  }
  std::reverse(recent.begin(), recent.end());
  past = {nullptr, recent.data(), recent.size()};
  return true;
}

bool Arguments::past_of(PyArrayObject* array, size_t row, Past& past) {
  if (!holds_integers(array)) return false;
  const char* const first = entry(array, row);
  if (PyArray_ITEMSIZE(array) == 8 && has_plain_rows(array)) {
    past = {nullptr, reinterpret_cast<const int64_t*>(first), last_extent(array)};
    return true;
  }
  const ptrdiff_t stride = last_stride(array);
  const auto read = [=](size_t i) { return integer_at(array, first + ptrdiff_t(i) * stride); };
  return copy_recent(last_extent(array), read, past);
}

// One sequence.
bool Arguments::past_of(nb::handle tokens, Past& past) {
  if (PyArrayObject* const array = as_array(tokens)) {
    return PyArray_NDIM(array) == 1 && past_of(array, 0, past);
  }
  if (is_list(tokens)) {
    if (size_of(tokens) > 0 && !integer_of(item(tokens, 0))) return false;
    return copy_recent(
        size_of(tokens), [=](size_t i) { return integer_of(item(tokens, i)); }, past);
  }
  SharedHistory* shared;
  if (!nb::try_cast(tokens, shared, false)) return false;
  past.history = loans_.emplace_front(*shared).get();
  return true;
}

bool Arguments::tokens(nb::handle tokens) {
  Column<Past>& pasts = batch_.pasts;
  if (tokens.is_none())
    return are_tables_ || (batch_.plans.all && !batch_.plans.all->needs_history);
  if (PyArrayObject* const array = as_array(tokens)) {
    return PyArray_NDIM(array) > 0 && fill(pasts, entries_of(array, 1), [&](size_t i, Past& past) {
             return past_of(array, i, past);
           });
  }
  const auto take = [&](nb::handle own, Past& past) { return past_of(own, past); };
  if (!take(tokens, pasts.all) && !from_list(pasts, tokens, take)) return false;
  return !pasts.all.history || rows_ == 1 || batch_.drafts;
}

bool Arguments::mask_of(PyArrayObject* array, size_t row, Bitmask& mask) const {
  if (!PyArray_ISINTEGER(array) || PyArray_ITEMSIZE(array) != 4 || !has_plain_rows(array)) {
    return false;
  }
  mask = {true, reinterpret_cast<const int32_t*>(entry(array, row)), last_extent(array)};
  // A mask with a word for each token may be a 0 or 1 for each, given by mistake. So it does not
  // fit, and Python reads it to find out.
  return are_tables_ || mask.count != batch_.scores.width() || mask.count == 1;
}

bool Arguments::mask(nb::handle mask) {
  if (mask.is_none()) return true;
  if (PyArrayObject* const array = as_array(mask)) {
    return PyArray_NDIM(array) > 0 &&
           fill(batch_.masks, entries_of(array, 1),
                [&](size_t i, Bitmask& own) { return mask_of(array, i, own); });
  }
  return from_list(batch_.masks, mask, [&](nb::handle row, Bitmask& own) {
    PyArrayObject* const array = as_array(row);
    return array && PyArray_NDIM(array) == 1 && mask_of(array, 0, own);
  });
}

bool Arguments::state(nb::handle state) {
  if (state.is_none()) return true;
  if (PyArrayObject* const array = as_array(state)) {
    return PyArray_TYPE(array) == NPY_FLOAT64 &&
           fill(batch_.states, entries_of(array, 0), [=](size_t i, double& value) {
             return std::isfinite(value = load<double>(entry(array, i)));
           });
  }
  const auto take = [](nb::handle number, double& value) {
    return PyFloat_Check(number.ptr()) && std::isfinite(value = PyFloat_AS_DOUBLE(number.ptr()));
  };
  return take(state, batch_.states.all) || from_list(batch_.states, state, take);
}

bool Arguments::given(nb::handle given) {
  return given.is_none() || integers(batch_.given, given, INT64_MAX);
}

}  // namespace tokensampler
