// The sampler's core as a program. Arrays come in the order of the fields of plan.Batch and
// plan.Outcome, and then each step's op, ids and values.

#include "core/job.h"
#include "core/threads.h"
#include "pipe.h"

using namespace tokensampler;

template <class T>
Table<T> table(const Array& array) {
  if (!array.item_size || !array.shape[0]) return {};
  return {array.items<T>(), size_t(array.shape[0]), array.count() / array.shape[0]};
}

template <class T>
std::vector<T> vector(const Array& array) {
  return {array.items<T>(), array.items<T>() + array.count()};
}

int main() {
  set_thread_limit(3);
  return serve([](const std::vector<Array>& a) {
    std::vector<Step> steps;
    for (size_t i = 17; i < a.size(); i += 3) {
      steps.emplace_back(Op(*a[i].items<int32_t>()), vector<int32_t>(a[i + 1]),
                         vector<double>(a[i + 2]));
    }
    run({steps,
         {a[0].scores(), table<double>(a[1]), table<uint64_t>(a[2]), table<int64_t>(a[3]),
          table<int32_t>(a[4]), table<double>(a[5])},
         {a[6].items<int64_t>(), a[7].items<uint8_t>(), a[8].items<double>(),
          a[9].items<uint64_t>(), a[10].items<uint64_t>(), a[11].items<int64_t>(),
          a[12].item_size ? size_t(a[12].shape.back()) : 0, a[12].items<int64_t>(),
          a[13].items<uint64_t>(), a[14].items<uint64_t>(), a[15].items<float>(),
          a[16].items<double>()}});
  });
}
