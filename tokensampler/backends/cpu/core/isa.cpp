#include "core/isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "tokensampler runs on x86-64 and arm64"
#endif

namespace tokensampler {
namespace {

#if defined(__x86_64__)
constexpr unsigned long kUnusualModes = 0xE040;  // flush to zero, rounding, denormals are zero
unsigned long control_word() { return _mm_getcsr(); }
void set_control_word(unsigned long word) { _mm_setcsr(static_cast<unsigned>(word)); }
#else
constexpr unsigned long kUnusualModes = 0x5C80003;  // AHP, FZ, rounding, FZ16, AH, FIZ
unsigned long control_word() {
  unsigned long word;
  asm volatile("mrs %0, fpcr" : "=r"(word));
  return word;
}
void set_control_word(unsigned long word) { asm volatile("msr fpcr, %0" : : "r"(word)); }
#endif

}  // namespace

#if defined(TS_WITH_AVX2)
bool has_avx2() {
  static const bool supported = [] {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __builtin_cpu_supports("bmi") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  }();
  return supported;
}
#else
bool has_avx2() { return false; }
#endif

StandardFloats::StandardFloats() : saved_(control_word()) {
  if (saved_ & kUnusualModes) set_control_word(saved_ & ~kUnusualModes);
}

StandardFloats::~StandardFloats() {
  if (saved_ & kUnusualModes) set_control_word(saved_);
}

}  // namespace tokensampler
