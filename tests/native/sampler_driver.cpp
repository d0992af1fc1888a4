// The sampler's core as a program. Arrays come in the order of the fields of plan.Batch and
// plan.Outcome, then rivals for the scores, the history and the mask, and then each step's kind and
// name, ids and values.
//
// With rivals, the call on one row is repeated at one position after another while they are copied
// over its inputs. The token is then the greatest id that any of the calls reported.

#include <algorithm>
#include <string>

#include "core/job.h"
#include "core/threads.h"
#include "pipe.h"
#include "writer.h"

using namespace tokensampler;

// Fills a column with make(first item, how many) for each entry of a table, if there is one.
template <class Item, class T, class Make>
void fill(Column<T>& column, const Array& table, Make make) {
  for (ptrdiff_t i = 0; table.item_size && i < table.shape[0]; ++i) {
    const size_t width = table.count() / table.shape[0];
    column.each.push_back(make(table.items<Item>() + i * width, width));
  }
}

template <class T>
void fill(Column<T>& column, const Array& table, size_t place = 0) {
  fill<T>(column, table, [=](const T* entry, size_t) { return entry[place]; });
}

template <class T>
std::vector<T> vector(const Array& array) {
  return {array.items<T>(), array.items<T>() + array.count()};
}

Batch batch_of(const Array* a) {
  Batch batch;
  batch.scores = a[0].scores();
  fill<double>(batch.settings, a[1], [](const double* entry, size_t) { return entry; });
  fill(batch.seeds, a[2], 0), fill(batch.streams, a[2], 1), fill(batch.positions, a[2], 2);
  fill<int64_t>(batch.pasts, a[3], [](int64_t* ids, size_t n) { return Past{nullptr, ids, n}; });
  fill<int32_t>(batch.masks, a[4], [](int32_t* bits, size_t n) { return Bitmask{true, bits, n}; });
  fill(batch.states, a[5]), fill(batch.generated, a[6]), fill(batch.given, a[7]);
  if (!a[6].item_size) batch.generated = batch.positions;
  return batch;
}

Outcome outcome_of(const Array* a) {
  const size_t top = a[6].item_size ? a[6].shape.back() : 0;
  return {a[0].items<int64_t>(),
          a[1].items<uint8_t>(),
          a[2].items<double>(),
          a[3].items<uint64_t>(),
          a[4].items<uint64_t>(),
          a[5].items<int64_t>(),
          top,
          a[6].items<int64_t>(),
          a[7].items<uint64_t>(),
          a[8].items<uint64_t>(),
          a[9].items<float>(),
          a[10].items<double>(),
          a[11].items<double>(),
          a[12].items<double>(),
          a[13].items<int64_t>()};
}

void run_beside_a_writer(Job& job, const Array* inputs, const Array* rivals) {
  const Outcome& outcome = job.outcome;
  uint64_t greatest = 0;  // so that a negative id counts as too great
  const Writer writer({{inputs[0], rivals[0]}, {inputs[3], rivals[1]}, {inputs[4], rivals[2]}},
                      200);
  for (; !writer.is_done(); ++job.batch.positions.each[0]) {
    run(job);
    greatest = std::max<uint64_t>(
        {greatest, uint64_t(*outcome.token), outcome.cut ? uint64_t(*outcome.cut) : 0});
    for (size_t i = 0; i < outcome.top && outcome.top_ids[i] != -1; ++i) {
      greatest = std::max<uint64_t>(greatest, outcome.top_ids[i]);
    }
  }
  *outcome.token = greatest;
}

int main() {
  constexpr size_t kBatchFields = 8, kFields = kBatchFields + 14, kRivals = 3;
  set_thread_limit(3);
  return serve([](const std::vector<Array>& a) {
    Plan plan;
    for (size_t i = kFields + kRivals; i < a.size(); i += 3) {
      const int32_t* const kind = a[i].items<int32_t>();
      const std::string name(kind + 1, kind + a[i].count());
      plan.steps.emplace_back(named(name), Kind(kind[0]), vector<int32_t>(a[i + 1]),
                              vector<double>(a[i + 2]));
    }
    Job job = {batch_of(&a[0]), outcome_of(&a[kBatchFields])};
    job.batch.plans.all = &plan;
    a[kFields].item_size ? run_beside_a_writer(job, &a[0], &a[kFields]) : run(job);
  });
}
