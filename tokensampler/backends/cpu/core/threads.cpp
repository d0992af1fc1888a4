#include "core/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "core/isa.h"

namespace tokensampler {
namespace {

constexpr size_t kCostPerThread = 1 << 20;  // a few times what starting a thread costs
constexpr size_t kCostPerRange = 1 << 16;

constexpr std::chrono::milliseconds kTimeBetweenChecks{50};

std::atomic<int> limit{1};
void (*interrupt_check)() = nullptr;

}  // namespace

int thread_limit() { return limit; }
void set_thread_limit(int value) { limit = value; }
void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void parallel_for(size_t count, size_t cost, const std::function<void(size_t, size_t)>& work) {
  if (count <= 1 || count * cost <= kCostPerRange) {
    const StandardFloats floats;
    return work(0, count);
  }
  const size_t threads =
      std::clamp(std::min(count, count * cost / kCostPerThread), size_t{1}, size_t(thread_limit()));

  // Rows differ in cost, so threads take small ranges as they come free.
  const size_t length = std::max(kCostPerRange / cost, size_t{1});
  std::atomic<size_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto take_ranges = [&](void (*check)()) {
    using Clock = std::chrono::steady_clock;
    try {
      Clock::time_point checked = Clock::now();
      for (size_t begin; !failed && (begin = next.fetch_add(length)) < count;) {
        if (check && Clock::now() - checked > kTimeBetweenChecks) check(), checked = Clock::now();
        const StandardFloats floats;
        work(begin, std::min(begin + length, count));
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };

  std::vector<std::thread> others;
  others.reserve(threads - 1);
  try {
    while (others.size() < threads - 1) others.emplace_back(take_ranges, nullptr);
  } catch (const std::system_error&) {
    // The system has no more threads to give: those we have will do the work.
  }
  take_ranges(interrupt_check);
  for (std::thread& thread : others) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tokensampler
