// Vectors of the native width. This is the only file with intrinsics: the kernels are written once
// with the compilers' vector extensions, and take from here what those cannot say well.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "core/isa.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#define TS_INLINE inline __attribute__((always_inline))
#define TS_UNROLL _Pragma("GCC unroll 16")

namespace tokensampler::TS_ISA {

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define TS_AVX2
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kFloatMax = std::numeric_limits<float>::max();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also masks: -1 or 0 in a lane
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halfwords = uint16_t __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));

template <int kCount, class Action>
TS_INLINE void repeat(Action action) {
  TS_UNROLL
  for (int i = 0; i < kCount; ++i) action(i);
}

template <class T>
TS_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

TS_INLINE Floats load(const float* from) { return load<Floats>(from); }

template <class T>
TS_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
TS_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

// Keeps a vector in a register as it stands. Otherwise GCC loads it once for each use, and regroups
// long chains of operations until they spill.
template <class Vector>
TS_INLINE Vector pinned(Vector value) {
#if defined(__aarch64__)
  asm("" : "+w"(value));
#else
  asm("" : "+x"(value));
#endif
  return value;
}

TS_INLINE Floats splat(float value) { return value - Floats{}; }

TS_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
  return load<Ints>(kNumbers);
}

template <class Vector>
TS_INLINE Vector greater(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
TS_INLINE Vector lesser(Vector a, Vector b) {
  return a < b ? a : b;
}

TS_INLINE Floats or_zero(Ints mask, Floats values) { return Floats(mask & Ints(values)); }
TS_INLINE Floats abs(Floats values) { return Floats(Ints(values) & 0x7FFFFFFF); }

// For each kLanes-bit mask, the numbers of the bytes (NEON) or lanes (AVX2) that it selects.
template <int kUnitsPerLane>
struct PackTable {
  uint8_t order[1 << kLanes][kLanes * kUnitsPerLane] = {};

  constexpr PackTable() {
    for (int mask = 0; mask < 1 << kLanes; ++mask) {
      for (int unit = 0, next = 0; unit < kLanes * kUnitsPerLane; ++unit) {
        if (mask >> (unit / kUnitsPerLane) & 1) order[mask][next++] = uint8_t(unit);
      }
    }
  }
};

// Each instruction set gives:
//   max, min            of values that are not NaN
//   round               to the nearest integer, ties to even, of values that are not negative
//   multiply_add        fused or not, so only for estimates
//   lane_bits           a mask's lanes as the bits of an integer
//   pack                the lanes that such bits select, moved to the front
//   pair_max            the maxima of neighbouring lanes, of one vector and then of another
//   read_float16, read_bfloat16, read_doubles       widening loads
//   NanWatch            notices NaN among the inputs of a reduction by `max`

#if defined(__aarch64__)

TS_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
TS_INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
TS_INLINE Floats round(Floats a) { return vrndnq_f32(a); }
TS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TS_INLINE unsigned lane_bits(Ints mask) { return vaddvq_s32(mask & Ints{1, 2, 4, 8}); }
TS_INLINE Floats pair_max(Floats a, Floats b) { return vpmaxq_f32(a, b); }

TS_INLINE Ints pack(Ints values, unsigned bits) {
  static constexpr PackTable<4> kTable;
  return Ints(vqtbl1q_u8(uint8x16_t(values), vld1q_u8(kTable.order[bits])));
}

TS_INLINE Floats read_float16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
TS_INLINE Floats read_bfloat16(const void* from) {
  return Floats(vshll_n_u16(load<uint16x4_t>(from), 16));
}
TS_INLINE Doubles read_doubles(const float* from) { return vcvt_f64_f32(vld1_f32(from)); }

struct NanWatch {  // NEON's max passes NaN on, so its results tell
  Floats top = {};
  TS_INLINE void inputs(Floats, Floats) {}
  TS_INLINE void result(Floats a) { top = max(top, a); }
  bool seen() const { return lane_bits(top != top); }
};

#else

#if defined(TS_AVX2)

TS_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TS_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
TS_INLINE Floats round(Floats a) { return _mm256_round_ps(a, _MM_FROUND_NO_EXC); }
TS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TS_INLINE unsigned lane_bits(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }
TS_INLINE Ints unordered(Floats a, Floats b) { return Ints(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)); }

TS_INLINE Floats pair_max(Floats a, Floats b) {
  return max(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
}

TS_INLINE Floats halves_max(Floats a, Floats b) {
  return max(_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31));
}

TS_INLINE Ints pack(Ints values, unsigned bits) {
  static constexpr PackTable<1> kTable;
  const __m256i order = _mm256_cvtepu8_epi32(_mm_loadu_si64(kTable.order[bits]));
  return Ints(_mm256_permutevar8x32_epi32(__m256i(values), order));
}

TS_INLINE Floats read_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TS_INLINE Floats read_bfloat16(const void* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
}
TS_INLINE Doubles read_doubles(const float* from) { return _mm256_cvtps_pd(load<__m128>(from)); }

#else

TS_INLINE Floats max(Floats a, Floats b) { return _mm_max_ps(a, b); }
TS_INLINE Floats min(Floats a, Floats b) { return _mm_min_ps(a, b); }
TS_INLINE Floats round(Floats a) { return a < 0x1p23f ? (a + 0x1p23f) - 0x1p23f : a; }
TS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
TS_INLINE unsigned lane_bits(Ints mask) { return _mm_movemask_ps(Floats(mask)); }
TS_INLINE Ints unordered(Floats a, Floats b) { return Ints(_mm_cmpunord_ps(a, b)); }

TS_INLINE Floats pair_max(Floats a, Floats b) {
  return max(_mm_shuffle_ps(a, b, 0x88), _mm_shuffle_ps(a, b, 0xDD));
}

TS_INLINE Ints pack(Ints values, unsigned bits) {
  static constexpr PackTable<1> kTable;
  const uint8_t* order = kTable.order[bits];
  return Ints{values[order[0]], values[order[1]], values[order[2]], values[order[3]]};
}

TS_INLINE Floats read_bfloat16(const void* from) {
  return Floats(_mm_unpacklo_epi16(__m128i{}, _mm_cvtsi64_si128(load<int64_t>(from))));
}

TS_INLINE Floats read_float16(const void* from) {
  const Ints bits = Ints(read_bfloat16(from)), moved = (bits & 0x7FFF0000) >> 3;
  const Ints finite = Ints(Floats(moved) * 0x1p112f);  // the exponents' biases differ by 112
  return Floats((moved < 0x0F800000 ? finite : moved | 0x7F800000) | (bits & INT32_MIN));
}

TS_INLINE Doubles read_doubles(const float* from) { return Doubles{from[0], from[1]}; }

#endif

struct NanWatch {
  Ints any = {};
  TS_INLINE void inputs(Floats a, Floats b) { any = pinned(any | unordered(a, b)); }
  TS_INLINE void result(Floats) {}
  bool seen() const { return lane_bits(any); }
};

#endif

TS_INLINE Floats pack(Floats values, unsigned bits) { return Floats(pack(Ints(values), bits)); }

// As lane_bits, for a comparison of Doubles.
template <class Mask>
TS_INLINE unsigned double_bits(Mask mask) {
#if defined(TS_AVX2)
  return _mm256_movemask_pd(Doubles(mask));
#else
  return unsigned((mask[0] & 1) | (mask[1] & 2));
#endif
}

// How many lanes the bits select.
TS_INLINE unsigned lane_count(unsigned bits) {
  return kLanes == 4 ? 0x4332322132212110u >> 4 * bits & 15 : __builtin_popcount(bits);
}

// Bit i says whether values[i] is at least `floor`, for 64 values.
TS_INLINE uint64_t bits_at_least(const float* values, float floor) {
  const auto test = [=](int vector) { return load(values + vector * kLanes) >= floor; };
#if defined(__aarch64__)
  const auto of_16 = [=](int v) {
    const uint16x8_t low = vuzp1q_u16(uint16x8_t(test(v)), uint16x8_t(test(v + 1)));
    const uint16x8_t high = vuzp1q_u16(uint16x8_t(test(v + 2)), uint16x8_t(test(v + 3)));
    return vuzp1q_u8(uint8x16_t(low), uint8x16_t(high)) &
           uint8x16_t(vdupq_n_u64(0x8040201008040201));
  };
  const uint8x16_t sums = vpaddq_u8(vpaddq_u8(of_16(0), of_16(4)), vpaddq_u8(of_16(8), of_16(12)));
  return uint64x2_t(vpaddq_u8(sums, sums))[0];
#elif defined(TS_AVX2)
  const auto of_32 = [=](int v) {
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(__m256i(test(v)), __m256i(test(v + 1))),
                           _mm256_packs_epi32(__m256i(test(v + 2)), __m256i(test(v + 3))));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return uint64_t{uint32_t(_mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, order)))};
  };
  return of_32(0) | of_32(4) << 32;
#else
  uint64_t bits = 0;
  TS_UNROLL
  for (int v = 0; v < 16; ++v) bits |= uint64_t{lane_bits(test(v))} << v * kLanes;
  return bits;
#endif
}

// Lane i of the result is the maximum of all lanes of vectors[i].
TS_INLINE Floats max_of_each(const Floats (&vectors)[kLanes]) {
  const auto of_four = [](const Floats* v) {
    return pair_max(pair_max(v[0], v[1]), pair_max(v[2], v[3]));
  };
#if defined(TS_AVX2)
  return halves_max(of_four(vectors), of_four(vectors + 4));
#else
  return of_four(vectors);
#endif
}

TS_INLINE float max_of_lanes(Floats values) {
#if defined(TS_AVX2)
  values = halves_max(values, values);
#endif
  values = pair_max(values, values);
  return pair_max(values, values)[0];
}

// Adds by halves, which is quicker than lane by lane.
template <class Vector>
TS_INLINE auto sum_of_lanes(Vector values) {
  using Item = decltype(+values[0]);
  if constexpr (sizeof values == 2 * sizeof(Item)) {
    return values[0] + values[1];
  } else {
    typedef Item Half __attribute__((vector_size(sizeof values / 2)));
    const char* bytes = reinterpret_cast<const char*>(&values);
    return sum_of_lanes(load<Half>(bytes) + load<Half>(bytes + sizeof(Half)));
  }
}

// Each lane's 64-bit product with a factor, as two halves.
struct WideProduct {
  Words high, low;
};

TS_INLINE WideProduct wide_product(Words a, uint32_t factor) {
#if defined(__aarch64__)
  const Words first = Words(vmull_n_u32(vget_low_u32(a), factor));
  const Words second = Words(vmull_high_n_u32(a, factor));
  return {vuzp2q_u32(first, second), vuzp1q_u32(first, second)};
#elif defined(TS_AVX2)
  const __m256i b = _mm256_set1_epi32(int(factor)), even = _mm256_mul_epu32(__m256i(a), b);
  const __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32(__m256i(a), 0xB1), b);
  return {Words(_mm256_blend_epi32(_mm256_shuffle_epi32(even, 0xB1), odd, 0xAA)),
          Words(_mm256_blend_epi32(even, _mm256_shuffle_epi32(odd, 0xB1), 0xAA))};
#else
  const __m128i b = _mm_set1_epi32(int(factor));
  const Floats first = Floats(_mm_mul_epu32(_mm_shuffle_epi32(__m128i(a), 0x50), b));
  const Floats second = Floats(_mm_mul_epu32(_mm_shuffle_epi32(__m128i(a), 0xFA), b));
  return {Words(_mm_shuffle_ps(first, second, 0xDD)), Words(_mm_shuffle_ps(first, second, 0x88))};
#endif
}

}  // namespace tokensampler::TS_ISA
