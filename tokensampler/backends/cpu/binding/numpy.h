// NumPy's C API. After a pass over a long row little of Python is left in the cache, and this
// touches far less of it than the buffer protocol and numpy.empty do.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tokensampler_numpy
#ifndef TS_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <vector>

// An attribute's name, made once. As a C string it would be decoded and hashed at each use.
#define TS_NAME(text)                                                      \
  [] {                                                                     \
    static const nanobind::handle name = PyUnicode_InternFromString(text); \
    return name;                                                           \
  }()

namespace tokensampler {

namespace nb = nanobind;

// Null for anything but a plain array in this machine's byte order.
inline PyArrayObject* as_array(nb::handle object) {
  auto* const array = reinterpret_cast<PyArrayObject*>(object.ptr());
  return PyArray_CheckExact(object.ptr()) && PyArray_ISNOTSWAPPED(array) ? array : nullptr;
}

template <class T>
constexpr int kDtype = std::is_same_v<T, float>      ? NPY_FLOAT32
                       : std::is_same_v<T, double>   ? NPY_FLOAT64
                       : std::is_same_v<T, int64_t>  ? NPY_INT64
                       : std::is_same_v<T, uint64_t> ? NPY_UINT64
                                                     : NPY_UINT8;

inline nb::object owned(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

// An array that is not initialised, and its items.
template <class T>
nb::object new_array(int rank, const npy_intp* shape, T*& items) {
  nb::object array = owned(PyArray_SimpleNew(rank, shape, kDtype<T>));
  items = static_cast<T*>(PyArray_DATA(as_array(array)));
  return array;
}

template <class T>
nb::object new_scalar(T value) {
  static PyArray_Descr* const dtype = PyArray_DescrFromType(kDtype<T>);
  return owned(PyArray_Scalar(&value, dtype, nullptr));
}

}  // namespace tokensampler
