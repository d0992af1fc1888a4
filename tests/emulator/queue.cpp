// Remembers which evaluation queued each MLX array, which Python cannot see.

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "mlx/array.h"

namespace mx = mlx::core;

namespace {

struct Queued {
  mx::array array;  // held, so that no later array gets its id
  int64_t turn;
};

std::unordered_map<std::uintptr_t, Queued> queued;

}  // namespace

// Gives this turn to all that an evaluation of these arrays is about to queue.
extern "C" void enqueue(int64_t turn, mx::array** arrays, int count) {
  std::vector<mx::array> left;
  for (int i = 0; i < count; ++i) left.push_back(*arrays[i]);
  while (!left.empty()) {
    const mx::array array = left.back();
    left.pop_back();
    if (array.status() != mx::array::Status::unscheduled) continue;
    if (!queued.emplace(array.id(), Queued{array, turn}).second) continue;
    left.insert(left.end(), array.inputs().begin(), array.inputs().end());
    left.insert(left.end(), array.siblings().begin(), array.siblings().end());
  }
}

// The last turn of these arrays. 0 stands for none: data from the host, or an array still unqueued.
extern "C" int last_turn(mx::array** arrays, int count) {
  int64_t last = 0;
  for (int i = 0; i < count; ++i) {
    const auto found = queued.find(arrays[i]->id());
    if (found != queued.end() && found->second.turn > last) last = found->second.turn;
  }
  return int(last);
}

extern "C" void forget() { queued.clear(); }
