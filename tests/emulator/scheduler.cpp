// Runs one dispatch. Each GPU thread is a fiber that runs from barrier to barrier; groups, and the
// threads between two barriers, take turns in a seeded random order.

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "thread.h"

#ifdef RACES
#include <sanitizer/tsan_interface.h>
#endif

// Pushes the callee-saved registers, stores the stack pointer in `from`, and resumes `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);

#if defined(__x86_64__)
constexpr int kSavedWords = 8, kReturnWord = 6;
asm(R"(.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax; jmp *%rax)");
constexpr ulong kFlushDenormals = 0x8040;
static ulong float_mode() { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(ulong mode) { __builtin_ia32_ldmxcsr(uint(mode)); }
#elif defined(__aarch64__)
constexpr int kSavedWords = 20, kReturnWord = 11;
asm(R"(.text
switch_stack:
  sub sp, sp, 160
  stp x19, x20, [sp]; stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]; stp x25, x26, [sp, 48]
  stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp; str x2, [x0]; mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]; ldp x25, x26, [sp, 48]
  ldp x27, x28, [sp, 64]; ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  add sp, sp, 160
  ret)");
constexpr ulong kFlushDenormals = 1 << 24;
static ulong float_mode() {
  ulong mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(ulong mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

namespace emulator {
namespace {

constexpr uint kMostThreads = 256;
constexpr size_t kStackBytes = (64 << 10) + 320;  // not a power of two, to spread over the cache
constexpr size_t kThreadgroupBytes = 32 << 10;
constexpr int kFinished = -1;

struct Launch {
  ulong grid[3], group[3], seed, buffer_count;
};

struct Fiber {
  void* stack;
  void* sanitizer;
  Thread thread;
  int waits_at;  // the line of a barrier, or kFinished
};

Fiber fibers[kMostThreads], scheduler, *current;
void* const* buffers;
const ulong* sizes;
ulong* bytes_read;
ulong buffer_count;
std::mt19937_64 generator;
void* shared[64];
size_t shared_count, shared_bytes;
uint phase;
char phase_clocks[2], error[200];

void resume(Fiber* from, Fiber* to) {
  current = to;
#ifdef RACES
  __tsan_switch_to_fiber(to->sanitizer, __tsan_switch_to_fiber_no_sync);
#endif
  switch_stack(&from->stack, to->stack);
}

// For ThreadSanitizer, all that came before a barrier precedes all that follows it, and no more.
void arrive([[maybe_unused]] uint at) {
#ifdef RACES
  __tsan_release(&phase_clocks[at % 2]);
#endif
}

void depart([[maybe_unused]] uint from) {
#ifdef RACES
  __tsan_acquire(&phase_clocks[from % 2]);
#endif
}

void wait(int place) {
  current->waits_at = place;
  arrive(phase);
  resume(current, &scheduler);
  depart(phase - 1);
}

void fiber_main() {
  depart(phase - 1);
  for (;;) {
    enter(buffers, current->thread);
    wait(kFinished);
  }
}

void reset_fibers() {
  static char* stacks =
      static_cast<char*>(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  for (uint i = 0; i < kMostThreads; ++i) {
    void** frame = reinterpret_cast<void**>(stacks + (i + 1) * kStackBytes) - kSavedWords;
    frame[kReturnWord] = reinterpret_cast<void*>(fiber_main);
    fibers[i].stack = frame;
#ifdef RACES
    fibers[i].sanitizer = __tsan_create_fiber(0);
    scheduler.sanitizer = __tsan_get_current_fiber();
#endif
  }
}

bool run_group(uint count) {
  static uchar order[kMostThreads];
  shared_count = shared_bytes = 0;
  std::iota(order, order + count, 0);
  std::shuffle(order, order + count, generator);
  do {
    arrive(phase++);
    const uint scramble = generator() % kMostThreads, first = generator() % count;
    for (uint i = 0; i < kMostThreads; ++i) {
      if ((i ^ scramble) < count)
        resume(&scheduler, &fibers[order[((i ^ scramble) + first) % count]]);
    }
    depart(phase);
    for (uint i = 1; i < count; ++i) {
      if (fibers[i].waits_at != fibers[0].waits_at) {
        snprintf(error, sizeof error,
                 "divergent barrier: thread 0 is at line %d and thread %u at line %d (-1: the end)",
                 fibers[0].waits_at, i, fibers[i].waits_at);
        return false;
      }
    }
  } while (fibers[0].waits_at != kFinished);
  if (shared_bytes <= kThreadgroupBytes) return true;
  snprintf(error, sizeof error, "%zu bytes of threadgroup memory exceed 32 KB", shared_bytes);
  return false;
}

uint3 unravel(ulong index, uint3 size) {
  return {uint(index % size.x), uint(index / size.x % size.y), uint(index / size.x / size.y)};
}

// The grid counts threads, so groups at its far edges can be partial.
bool run_grid(uint3 grid, uint3 full) {
  const uint3 groups = {(grid.x + full.x - 1) / full.x, (grid.y + full.y - 1) / full.y,
                        (grid.z + full.z - 1) / full.z};
  std::vector<ulong> order(ulong(groups.x) * groups.y * groups.z);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (ulong index : order) {
    const uint3 group = unravel(index, groups);
    const uint3 start = {group.x * full.x, group.y * full.y, group.z * full.z};
    const uint3 size = {min(full.x, grid.x - start.x), min(full.y, grid.y - start.y),
                        min(full.z, grid.z - start.z)};
    const uint count = size.x * size.y * size.z;
    for (uint i = 0; i < count; ++i) {
      const uint3 local = count == size.x ? uint3{i, 0, 0} : unravel(i, size);
      const uint3 global = {start.x + local.x, start.y + local.y, start.z + local.z};
      fibers[i].thread = {global, local, group, groups, grid, size, i};
    }
    if (!run_group(count)) return false;
  }
  return true;
}

void count_load(const void* address, ulong size) {
  for (ulong i = 0; i < buffer_count; ++i) {
    if (ulong(address) - ulong(buffers[i]) < sizes[i]) {
      bytes_read[i] += size;
      return;
    }
  }
}

}  // namespace

void barrier(int line) { wait(line); }

// The first thread to reach a threadgroup variable fills it with noise.
void share(void* memory, size_t size) {
  for (size_t i = 0; i < shared_count; ++i) {
    if (shared[i] == memory) return;
  }
  shared[shared_count++] = memory;
  shared_bytes += size;
#ifndef RACES  // where this write would count as a race
  memset(memory, int(generator() | 1), size);
#endif
}

// Returns an error message, or null.
extern "C" const char* dispatch(const Launch* launch, void* const* launch_buffers,
                                const ulong* launch_sizes, ulong* launch_bytes_read) {
  const auto triple = [](const ulong* n) { return uint3{uint(n[0]), uint(n[1]), uint(n[2])}; };
  if (launch->group[0] * launch->group[1] * launch->group[2] > kMostThreads) {
    return "some GPUs refuse a threadgroup of more than 256 threads";
  }
  buffers = launch_buffers, sizes = launch_sizes, bytes_read = launch_bytes_read;
  buffer_count = launch->buffer_count;
  generator.seed(launch->seed);
  reset_fibers();
  const ulong mode = float_mode();
  set_float_mode(mode | kFlushDenormals);
  const bool sound = run_grid(triple(launch->grid), triple(launch->group));
  set_float_mode(mode);
  return sound ? nullptr : error;
}

// Called by code built with -fsanitize-coverage=trace-loads.
extern "C" void __sanitizer_cov_load1(const void* address) { count_load(address, 1); }
extern "C" void __sanitizer_cov_load2(const void* address) { count_load(address, 2); }
extern "C" void __sanitizer_cov_load4(const void* address) { count_load(address, 4); }
extern "C" void __sanitizer_cov_load8(const void* address) { count_load(address, 8); }
extern "C" void __sanitizer_cov_load16(const void* address) { count_load(address, 16); }

}  // namespace emulator

#ifdef PROGRAM
// Sanitizers need a process of their own. It reads a Launch, the buffers' sizes and the buffers,
// and writes the buffers back. Each is an allocation of its exact size.
int main() {
  const auto read = [](void* into, size_t size) {
    if (fread(into, 1, size, stdin) != size) abort();
  };
  emulator::Launch launch;
  read(&launch, sizeof launch);
  std::vector<ulong> sizes(launch.buffer_count), bytes_read(launch.buffer_count);
  read(sizes.data(), sizes.size() * sizeof(ulong));
  std::vector<void*> buffers;
  for (ulong size : sizes) read(buffers.emplace_back(malloc(size)), size);
  if (const char* error =
          emulator::dispatch(&launch, buffers.data(), sizes.data(), bytes_read.data())) {
    fputs(error, stderr);
    _Exit(1);
  }
  for (size_t i = 0; i < sizes.size(); ++i) fwrite(buffers[i], 1, sizes[i], stdout);
  fflush(stdout);
  _Exit(0);
}
#endif
