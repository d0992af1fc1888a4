// Spreading a large job over cores. Threads last for one call, so a fork finds none to miss.
#pragma once

#include <cstddef>
#include <functional>

namespace tokensampler {

int thread_limit();
void set_thread_limit(int limit);

// A long job calls `check` now and then, on the thread that started it, and ends if that throws.
void set_interrupt_check(void (*check)());

// Calls work(begin, end) on ranges that cover [0, count), under StandardFloats. `cost` is roughly
// how many scores one item reads; a job too small to pay for a thread starts none.
void parallel_for(size_t count, size_t cost, const std::function<void(size_t, size_t)>& work);

}  // namespace tokensampler
