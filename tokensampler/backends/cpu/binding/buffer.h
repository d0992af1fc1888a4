// Python's buffer protocol, the cheapest way to an array's memory.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>

#include "core/scores.h"

namespace tokensampler {

namespace nb = nanobind;

// Holds an array's memory while it lives. None gives a buffer without data.
class Buffer {
 public:
  static constexpr int kAnyStrides = PyBUF_RECORDS_RO;
  static constexpr int kInput = PyBUF_C_CONTIGUOUS;
  static constexpr int kOutput = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE;

  Buffer(nb::handle array, int flags) {
    if (!array.is_none() && PyObject_GetBuffer(array.ptr(), &view_, flags) != 0) {
      throw nb::python_error();
    }
  }
  ~Buffer() { PyBuffer_Release(&view_); }
  Buffer(const Buffer&) = delete;

  int rank() const { return view_.ndim; }
  size_t extent(int axis) const { return view_.shape[axis]; }
  size_t item_size() const { return view_.itemsize; }
  size_t count() const { return view_.obj ? view_.len / view_.itemsize : 0; }

  // The items, of which there must be `expected`; null for None.
  template <class T>
  T* items(size_t expected) const {
    if (view_.obj && (item_size() != sizeof(T) || count() != expected)) {
      throw nb::value_error("an array passed to the native core has the wrong size or dtype");
    }
    return static_cast<T*>(view_.buf);
  }

  // An array of float32, float16, or bfloat16 given as uint16.
  Scores scores() const {
    const char code = rank() > 0 ? view_.format[std::strlen(view_.format) - 1] : '\0';
    if (code != 'f' && code != 'e' && code != 'H') {
      throw nb::type_error("the native core reads rows of float32, float16 or bfloat16");
    }
    const Format format = code == 'f'   ? Format::kFloat32
                          : code == 'e' ? Format::kFloat16
                                        : Format::kBfloat16;
    return {static_cast<const char*>(view_.buf), format, rank(), view_.shape, view_.strides};
  }

 private:
  Py_buffer view_ = {};
};

}  // namespace tokensampler
