// The caller's scores, as they lie in memory.
#pragma once

#include <cstddef>

namespace tokensampler {

enum class Format { kFloat32, kFloat16, kBfloat16 };

struct RowView {
  const char* data;  // need not be aligned
  Format format;
  size_t size;
  ptrdiff_t stride;  // in bytes; may be zero or negative
};

// An array [..., V], whose rows are numbered in C order.
struct Scores {
  const char* data;
  Format format;
  int rank;
  const ptrdiff_t* shape;
  const ptrdiff_t* strides;  // in bytes

  size_t width() const { return shape[rank - 1]; }

  size_t rows() const {
    size_t count = 1;
    for (int axis = 0; axis < rank - 1; ++axis) count *= shape[axis];
    return count;
  }

  RowView row(size_t number) const {
    ptrdiff_t offset = 0;
    for (int axis = rank - 2; number > 0; number /= shape[axis--]) {
      offset += static_cast<ptrdiff_t>(number % shape[axis]) * strides[axis];
    }
    return {data + offset, format, width(), strides[rank - 1]};
  }
};

}  // namespace tokensampler
