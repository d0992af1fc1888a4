// Runs one dispatch. Each GPU thread is a fiber that runs from barrier to barrier; groups, and the
// threads between two barriers, take turns in a seeded random order.

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "lockstep.h"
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

using std::max;
using std::min;

constexpr uint kMostThreads = 256;
constexpr size_t kStackBytes = (64 << 10) + 320;  // not a power of two, to spread over the cache
constexpr size_t kThreadgroupBytes = 32 << 10;
constexpr int kFinished = -1;

struct Launch {
  ulong grid[3], group[3], seed, flushes_denormals, buffer_count;
};

// Of a dispatch, those of its slowest group. Between two barriers, the slowest 32 threads count.
struct CriticalPath {
  ulong loads, barriers;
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
Trace traces[kMostThreads];
CriticalPath* critical_path;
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

ulong take_slowest_loads(uint count) {
  ulong slowest = 0;
  if (traces[0].capacity() == 0) return 0;  // the kernel was not built to be counted
  for (uint first = 0; first < count; first += kLanes) {
    slowest = max(slowest, loads_in_lockstep(traces + first, min(kLanes, count - first)));
  }
  for (Trace& trace : traces) trace.clear();
  return slowest;
}

bool run_group(uint count) {
  CriticalPath path = {0, 0};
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
    path.loads += take_slowest_loads(count);
    path.barriers += fibers[0].waits_at != kFinished;
    for (uint i = 1; i < count; ++i) {
      if (fibers[i].waits_at != fibers[0].waits_at) {
        snprintf(error, sizeof error,
                 "divergent barrier: thread 0 is at line %d and thread %u at line %d (-1: the end)",
                 fibers[0].waits_at, i, fibers[i].waits_at);
        return false;
      }
    }
  } while (fibers[0].waits_at != kFinished);
  critical_path->loads = max(critical_path->loads, path.loads);
  critical_path->barriers = max(critical_path->barriers, path.barriers);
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

#ifdef PROGRAM
bool run_guarded(uint3 grid, uint3 group) { return run_grid(grid, group); }
#else
sigjmp_buf before_the_grid;

// A wild address in a kernel is reported, so that it does not end the tests' process.
bool run_guarded(uint3 grid, uint3 group) {
  struct sigaction ours = {}, segv, bus;
  ours.sa_handler = [](int) { siglongjmp(before_the_grid, 1); };
  sigaction(SIGSEGV, &ours, &segv);
  sigaction(SIGBUS, &ours, &bus);
  volatile bool sound = false;
  if (sigsetjmp(before_the_grid, 1) == 0) {
    sound = run_grid(grid, group);
  } else {
    snprintf(error, sizeof error, "illegal address in thread %ld", long(current - fibers));
  }
  sigaction(SIGSEGV, &segv, nullptr);
  sigaction(SIGBUS, &bus, nullptr);
  return sound;
}
#endif

void record(const void* place, bool is_load) {
  traces[current - fibers].push_back(2 * ulong(place) + is_load);
}

void count_load(const void* address, ulong size, const void* place) {
  if (ulong(address) - ulong(__builtin_frame_address(0)) < kStackBytes) return;
  for (ulong i = 0; i < buffer_count; ++i) {
    if (ulong(address) - ulong(buffers[i]) < sizes[i]) {
      bytes_read[i] += size;
      record(place, true);
      return;
    }
  }
}

}  // namespace

void barrier(int line) { wait(line); }

const Thread& self() { return current->thread; }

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

// `counts` gets the bytes read of each buffer, and then the critical path. Returns an error
// message, or null.
extern "C" const char* dispatch(const Launch* launch, void* const* launch_buffers,
                                const ulong* launch_sizes, ulong* counts) {
  const auto triple = [](const ulong* n) { return uint3{uint(n[0]), uint(n[1]), uint(n[2])}; };
  if (launch->group[0] * launch->group[1] * launch->group[2] > kMostThreads) {
    return "some GPUs refuse a threadgroup of more than 256 threads";
  }
  buffers = launch_buffers, sizes = launch_sizes, bytes_read = counts;
  buffer_count = launch->buffer_count;
  critical_path = reinterpret_cast<CriticalPath*>(counts + buffer_count);
  for (Trace& trace : traces) trace.clear();
  generator.seed(launch->seed);
  reset_fibers();
  const ulong mode = float_mode();
  if (launch->flushes_denormals) set_float_mode(mode | kFlushDenormals);
  const bool sound = run_guarded(triple(launch->grid), triple(launch->group));
  set_float_mode(mode);
  return sound ? nullptr : error;
}

// Called by code built with -fsanitize-coverage=trace-pc,trace-loads.
extern "C" void __sanitizer_cov_trace_pc() { record(__builtin_return_address(0), false); }
#define EMULATOR_LOAD(size)                                         \
  extern "C" void __sanitizer_cov_load##size(const void* address) { \
    count_load(address, size, __builtin_return_address(0));         \
  }
EMULATOR_LOAD(1)
EMULATOR_LOAD(2)
EMULATOR_LOAD(4)
EMULATOR_LOAD(8)
EMULATOR_LOAD(16)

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
  std::vector<ulong> sizes(launch.buffer_count), counts(launch.buffer_count + 2);
  read(sizes.data(), sizes.size() * sizeof(ulong));
  std::vector<void*> buffers;
  for (ulong size : sizes) read(buffers.emplace_back(malloc(size)), size);
  if (const char* error =
          emulator::dispatch(&launch, buffers.data(), sizes.data(), counts.data())) {
    fputs(error, stderr);
    _Exit(1);
  }
  for (size_t i = 0; i < sizes.size(); ++i) fwrite(buffers[i], 1, sizes[i], stdout);
  fflush(stdout);
  _Exit(0);
}
#endif
