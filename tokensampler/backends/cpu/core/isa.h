// The files in kernels/ are compiled once for each instruction set, into the namespace TS_ISA:
// `baseline` (SSE2 on x86-64, NEON on arm64) and, on x86-64, `avx2`.
#pragma once

#ifndef TS_ISA
#define TS_ISA baseline
#endif

// Declares a kernel's entry point in the namespace of every instruction set.
#define TS_DECLARE(...) \
  namespace baseline {  \
  __VA_ARGS__;          \
  }                     \
  namespace avx2 {      \
  __VA_ARGS__;          \
  }

// The best build of an entry point that this processor can run.
#ifdef TS_WITH_AVX2
#define TS_BEST(entry) (::tokensampler::has_avx2() ? avx2::entry : baseline::entry)
#else
#define TS_BEST(entry) (baseline::entry)
#endif

namespace tokensampler {

bool has_avx2();

// While it lives, this thread rounds to nearest and keeps subnormals, whatever another library
// has asked for (torch.set_flush_denormal, or anything linked with -ffast-math).
class StandardFloats {
 public:
  StandardFloats();
  ~StandardFloats();
  StandardFloats(const StandardFloats&) = delete;

 private:
  unsigned long saved_;
};

}  // namespace tokensampler
