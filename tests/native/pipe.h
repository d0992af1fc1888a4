// The C++ end of builds.py: arrays come in on standard input, and the outputs go back.
// Each array gets memory of exactly its own extent, so that ASan sees any read past it.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "core/scores.h"

struct Array {
  int64_t is_output = 0, item_size = 0, is_float = 0, offset = 0, bytes = 0;  // item_size 0: None
  std::vector<ptrdiff_t> shape, strides;
  std::unique_ptr<char[]> memory;

  size_t count() const {
    size_t items = item_size != 0;
    for (const ptrdiff_t extent : shape) items *= extent;
    return items;
  }

  template <class T>
  T* items() const {
    return item_size ? reinterpret_cast<T*>(memory.get() + offset) : nullptr;
  }

  tokensampler::Scores scores() const {
    using tokensampler::Format;
    const Format format = item_size == 4 ? Format::kFloat32
                          : is_float     ? Format::kFloat16
                                         : Format::kBfloat16;
    return {items<char>(), format, int(shape.size()), shape.data(), strides.data()};
  }
};

inline void read_bytes(void* to, size_t count) {
  if (count && std::fread(to, 1, count, stdin) != count) std::exit(0);
}

inline int64_t read_number() {
  int64_t number;
  read_bytes(&number, sizeof number);
  return number;
}

// Answers calls, each with handle(arrays), until the input ends.
template <class Handle>
int serve(Handle handle) {
  for (;;) {
    std::vector<Array> arrays(read_number());
    for (Array& a : arrays) {
      for (int64_t* field : {&a.is_output, &a.item_size, &a.is_float, &a.offset, &a.bytes}) {
        *field = read_number();
      }
      for (int64_t rank = read_number(); rank > 0; --rank) {
        a.shape.push_back(read_number());
        a.strides.push_back(read_number());
      }
      a.memory.reset(new char[a.bytes]);
      read_bytes(a.memory.get(), a.bytes);
    }
    handle(arrays);
    for (const Array& a : arrays) {
      if (a.is_output) std::fwrite(a.items<char>(), 1, a.bytes - a.offset, stdout);
    }
    std::fputc('.', stdout);
    std::fflush(stdout);
  }
}
