// How many loads 32 threads make one after another, if they run in lockstep as on a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace emulator {

constexpr unsigned kLanes = 32;

// What one thread did between two barriers. Each event is twice the address of a basic block that
// it entered, or twice the address of a load from a buffer, plus 1.
using Trace = std::vector<uint64_t>;

// The kernel is one unoptimised function, so addresses are in the order of the source. Always
// advancing the threads at the lowest address makes the others wait where the paths meet again.
inline uint64_t loads_in_lockstep(const Trace* traces, unsigned count) {
  size_t next[kLanes] = {};
  const auto event = [&](unsigned i) {
    return next[i] < traces[i].size() ? traces[i][next[i]] : UINT64_MAX;
  };
  for (uint64_t loads = 0;;) {
    uint64_t lowest = UINT64_MAX;
    for (unsigned i = 0; i < count; ++i) lowest = std::min(lowest, event(i));
    if (lowest == UINT64_MAX) return loads;
    for (unsigned i = 0; i < count; ++i) next[i] += event(i) == lowest;
    loads += lowest & 1;
  }
}

}  // namespace emulator
