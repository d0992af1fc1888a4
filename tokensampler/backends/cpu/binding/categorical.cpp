// The stored CDF and its search. Every array but the scores is a C-contiguous [rows, length].
#include <memory>

#include "binding/buffer.h"
#include "core/cdf.h"
#include "core/threads.h"

namespace tokensampler {
namespace {

constexpr size_t kCostPerItem = 16;  // of a category or a draw, in scores read

// Uninitialised memory that tracemalloc can see.
template <class T>
std::unique_ptr<T[], void (*)(void*)> scratch(size_t count) {
  void* memory = PyMem_RawMalloc(count * sizeof(T));
  if (!memory) throw std::bad_alloc();
  return {static_cast<T*>(memory), PyMem_RawFree};
}

size_t row_length(const Buffer& table) {
  if (table.rank() != 2) throw nb::value_error("the native core takes tables [rows, length]");
  return table.extent(1);
}

size_t checked_size(size_t size) {
  if (size == 0 || size >> 31) throw nb::value_error("a CDF has 1 to 2^31 - 1 categories");
  return size;
}

template <class Work>
void for_rows(size_t rows, size_t items, const Work& work) {
  const nb::gil_scoped_release released;
  parallel_for(rows, items * kCostPerItem, work);
}

void fixed_point_cdf(nb::handle scores_array, nb::handle cdf_array) {
  const Buffer input(scores_array, Buffer::kAnyStrides), output(cdf_array, Buffer::kOutput);
  const Scores scores = input.scores();
  const size_t rows = scores.rows(), size = checked_size(scores.width());
  uint64_t* cdf = output.items<uint64_t>(rows * size);
  for_rows(rows, size, [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) {
      TS_BEST(write_cdf)(scores.row(row), cdf + row * size);
    }
  });
}

template <class Word>
void search_rows(const Buffer& cdf_table, const Buffer& bits_table, const Buffer& output) {
  const size_t size = checked_size(row_length(cdf_table)), count = row_length(bits_table);
  const size_t rows = cdf_table.extent(0);
  const uint64_t* cdf = cdf_table.items<uint64_t>(rows * size);
  const Word* bits = bits_table.items<Word>(rows * count);
  uint32_t* found = output.items<uint32_t>(rows * count);
  for_rows(rows, count + 1, [&](size_t begin, size_t end) {
    const auto guide = scratch<uint32_t>(guide_size(size, count));
    for (size_t row = begin; row < end; ++row) {
      const CdfTable table = {cdf + row * size, size, guide.get()};
      TS_BEST(search_cdf(table, bits + row * count, count, found + row * count));
    }
  });
}

void categorical_search(nb::handle cdf_array, nb::handle bits_array, nb::handle found_array) {
  const Buffer cdf(cdf_array, Buffer::kInput), bits(bits_array, Buffer::kInput);
  const Buffer output(found_array, Buffer::kOutput);
  (bits.item_size() == 4 ? search_rows<uint32_t> : search_rows<uint64_t>)(cdf, bits, output);
}

void categorical(nb::handle scores_array, uint64_t seed, nb::handle found_array) {
  const Buffer input(scores_array, Buffer::kAnyStrides), output(found_array, Buffer::kOutput);
  const Scores scores = input.scores();
  const size_t rows = scores.rows(), size = checked_size(scores.width());
  const size_t count = row_length(output);
  uint32_t* found = output.items<uint32_t>(rows * count);
  for_rows(rows, size + count, [&](size_t begin, size_t end) {
    const auto cdf = scratch<uint64_t>(size);
    const auto guide = scratch<uint32_t>(guide_size(size, count));
    const CdfTable table = {cdf.get(), size, guide.get()};
    for (size_t row = begin; row < end; ++row) {
      TS_BEST(write_cdf)(scores.row(row), cdf.get());
      TS_BEST(draw_from_cdf)(table, seed, uint32_t(row), count, found + row * count);
    }
  });
}

// `drawn` gets the number of draws that each row could give.
void categorical_distinct(nb::handle scores_array, uint64_t seed, nb::handle found_array,
                          nb::handle drawn_array) {
  const Buffer input(scores_array, Buffer::kAnyStrides), output(found_array, Buffer::kOutput);
  const Buffer counts(drawn_array, Buffer::kOutput);
  const Scores scores = input.scores();
  const size_t rows = scores.rows(), size = checked_size(scores.width());
  const size_t count = row_length(output);
  uint32_t* found = output.items<uint32_t>(rows * count);
  uint32_t* drawn = counts.items<uint32_t>(rows);
  for_rows(rows, size + count, [&](size_t begin, size_t end) {
    const auto memory = scratch<Arrival>(arrivals_size(size, count));
    for (size_t row = begin; row < end; ++row) {
      drawn[row] = uint32_t(TS_BEST(draw_distinct)(scores.row(row), seed, uint32_t(row), count,
                                                   memory.get(), found + row * count));
    }
  });
}

}  // namespace

void bind_categorical(nb::module_& module) {
  module.def("fixed_point_cdf", &fixed_point_cdf);
  module.def("categorical_search", &categorical_search);
  module.def("categorical", &categorical);
  module.def("categorical_distinct", &categorical_distinct);
}

}  // namespace tokensampler
