#include "core/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "core/isa.h"

namespace tokensampler {
namespace {

constexpr size_t kCostPerThread = 1 << 20;  // a few times what starting a thread costs
constexpr size_t kCostPerRange = 1 << 16;

std::atomic<int> limit{1};

}  // namespace

int thread_limit() { return limit; }
void set_thread_limit(int value) { limit = value; }

void parallel_for(size_t count, size_t cost, const std::function<void(size_t, size_t)>& work) {
  const size_t threads = std::min({size_t(thread_limit()), count, count * cost / kCostPerThread});
  if (threads < 2) {
    const StandardFloats floats;
    return work(0, count);
  }

  // Rows differ in cost, so threads take small ranges as they come free.
  const size_t length = std::max(kCostPerRange / cost, size_t{1});
  std::atomic<size_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto take_ranges = [&] {
    const StandardFloats floats;
    try {
      for (size_t begin; (begin = next.fetch_add(length)) < count;) {
        work(begin, std::min(begin + length, count));
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };

  std::vector<std::thread> others;
  others.reserve(threads - 1);
  try {
    while (others.size() < threads - 1) others.emplace_back(take_ranges);
  } catch (const std::system_error&) {
    // The system has no more threads to give: those we have will do the work.
  }
  take_ranges();
  for (std::thread& thread : others) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tokensampler
