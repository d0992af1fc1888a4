// The limit for any sampler: read every score once, and do next to nothing with it.

#include <algorithm>
#include <cstddef>

#if defined(__AVX2__)
#include <immintrin.h>
using Vector = __m256;
static Vector load(const float* scores) { return _mm256_loadu_ps(scores); }
static Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
#elif defined(__SSE2__)
#include <emmintrin.h>
using Vector = __m128;
static Vector load(const float* scores) { return _mm_loadu_ps(scores); }
static Vector larger(Vector a, Vector b) { return _mm_max_ps(a, b); }
#else
#include <arm_neon.h>
using Vector = float32x4_t;
static Vector load(const float* scores) { return vld1q_f32(scores); }
static Vector larger(Vector a, Vector b) { return vmaxq_f32(a, b); }
#endif

constexpr size_t kLanes = sizeof(Vector) / sizeof(float);
constexpr size_t kAccumulators = 8;  // enough that no max waits for the one before
constexpr size_t kStride = kLanes * kAccumulators;

extern "C" int vector_bits() { return 8 * sizeof(Vector); }

extern "C" float max_pass(const float* scores, size_t size) {
  if (size < kStride) return *std::max_element(scores, scores + size);
  Vector best[kAccumulators];
  // Starting from the last stride covers the scores that the loop leaves over.
  for (size_t a = 0; a < kAccumulators; ++a) best[a] = load(scores + size - kStride + a * kLanes);
  for (size_t i = 0; i + kStride <= size; i += kStride) {
    for (size_t a = 0; a < kAccumulators; ++a) {
      best[a] = larger(best[a], load(scores + i + a * kLanes));
    }
  }
  for (size_t a = 1; a < kAccumulators; ++a) best[0] = larger(best[0], best[a]);
  float top = best[0][0];
  for (size_t lane = 1; lane < kLanes; ++lane) top = std::max<float>(top, best[0][lane]);
  return top;
}
