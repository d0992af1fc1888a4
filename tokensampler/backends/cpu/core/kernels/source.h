// Reading a row in blocks, whatever its format and stride, and the one pass that sees all of it.
#pragma once

#include <algorithm>

#include "core/kernels/simd.h"
#include "core/scores.h"

namespace tokensampler::TS_ISA {

constexpr int kBlockBits = 7;
constexpr size_t kBlock = size_t{1} << kBlockBits;

inline size_t round_up(size_t count, size_t unit) { return (count + unit - 1) / unit * unit; }

// The greatest of `count` values, a multiple of kLanes, none of them NaN.
TS_INLINE float max_of(const float* values, size_t count) {
  Floats even = splat(-kInfinity), odd = even;
  size_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = max(even, load(values + i));
    odd = max(odd, load(values + i + kLanes));
  }
  if (i < count) even = max(even, load(values + i));
  return max_of_lanes(max(even, odd));
}

class Source {
 public:
  Source() = default;

  explicit Source(const RowView& view) : view_(view) {
    const bool half = view.format != Format::kFloat32;
    packed_blocks_ = view.stride == (half ? 2 : 4) ? view.size / kBlock : 0;
    const bool aligned = reinterpret_cast<uintptr_t>(view.data) % alignof(float) == 0;
    plain_blocks_ = !half && aligned ? packed_blocks_ : 0;
  }

  size_t size() const { return view_.size; }
  size_t blocks() const { return (view_.size + kBlock - 1) / kBlock; }

  // Drops trailing scores that are -inf already, so that their block can still be read in place.
  void shorten(size_t size) { view_.size = size; }

  float at(size_t index) const {
    if (view_.format == Format::kFloat32) return load<float>(address(index));
    const Halfwords bits = {load<uint16_t>(address(index))};
    return (view_.format == Format::kFloat16 ? read_float16(&bits) : read_bfloat16(&bits))[0];
  }

  // A block as kBlock floats, padded with -inf: in place if possible, and otherwise in `buffer`.
  TS_INLINE const float* read(size_t block, float* buffer) const {
    if (block < plain_blocks_) return reinterpret_cast<const float*>(view_.data) + block * kBlock;
    if (block < packed_blocks_ && view_.format != Format::kFloat32) {
      widen(address(block * kBlock), buffer);
    } else {
      copy(block, buffer);
    }
    return buffer;
  }

  // Writes each block's maximum, passing over NaN, and says whether there was any.
  bool find_maxima(float* maxima) const {
    const size_t grouped = packed_blocks_ / kLanes * kLanes;
    bool has_nan = false;
    if (grouped > 0) {
      has_nan = view_.format == Format::kFloat32   ? scan(Float32Blocks{}, grouped, maxima)
                : view_.format == Format::kFloat16 ? scan(HalfBlocks<true>{}, grouped, maxima)
                                                   : scan(HalfBlocks<false>{}, grouped, maxima);
    }
    for (size_t block = has_nan ? 0 : grouped; block < blocks(); ++block) {
      alignas(64) float buffer[kBlock];
      const float* scores = read(block, buffer);
      Float32Blocks whole;
      const Floats tops = whole.lane_maxima(reinterpret_cast<const char*>(scores));
      if (whole.saw_nan()) {
        has_nan = true;
        for (size_t i = 0; i < kBlock; i += kLanes) {
          const Floats x = load(scores + i);
          store(buffer + i, x == x ? x : splat(-kInfinity));
        }
        maxima[block] = max_of(buffer, kBlock);
      } else {
        maxima[block] = max_of_lanes(tops);
      }
    }
    return has_nan;
  }

 private:
  struct Float32Blocks {
    static constexpr size_t kBytes = 4 * kBlock;
    NanWatch watch;

    TS_INLINE Floats max_of_pair(const char* data) {
      const Floats a = pinned(load<Floats>(data)), b = pinned(load<Floats>(data + sizeof a));
      watch.inputs(a, b);
      return max(a, b);
    }

    TS_INLINE Floats lane_maxima(const char* data) {
      constexpr size_t kPair = 2 * sizeof(Floats);
      Floats even = max_of_pair(data), odd = max_of_pair(data + kPair);
      TS_UNROLL
      for (size_t i = 2 * kPair; i < kBytes; i += 2 * kPair) {
        even = max(even, max_of_pair(data + i));
        odd = max(odd, max_of_pair(data + i + kPair));
      }
      const Floats tops = max(even, odd);
      watch.result(tops);
      return tops;
    }

    bool saw_nan() const { return watch.seen(); }
  };

  // Half-precision scores are compared as 16-bit integers, twice as many at a time. As signed
  // integers the greatest is the best score, unless all are negative: then the least is.
  template <bool kFloat16>
  struct HalfBlocks {
    static constexpr size_t kBytes = 2 * kBlock;
    static constexpr int16_t kInfinityBits = kFloat16 ? 0x7C00 : 0x7F80;
    Shorts most_positive = {};
    Halfwords most_negative = {};

    TS_INLINE Floats lane_maxima(const char* data) {
      Shorts greatest = load<Shorts>(data), least = greatest;
      Halfwords negative = Halfwords(greatest);
      TS_UNROLL
      for (size_t i = sizeof(Shorts); i < kBytes; i += sizeof(Shorts)) {
        const Shorts bits = pinned(load<Shorts>(data + i));
        greatest = greater(greatest, bits);
        least = lesser(least, bits);
        negative = greater(negative, Halfwords(bits));
      }
      most_positive = greater(most_positive, greatest);
      most_negative = greater(most_negative, negative);
      const Shorts best = greatest < 0 ? least : greatest;
      if (!kFloat16) return max(Floats(Words(best) << 16), Floats(Words(best) & 0xFFFF0000));
      const char* halves = reinterpret_cast<const char*>(&best);
      return max(read_float16(halves), read_float16(halves + sizeof best / 2));
    }

    bool saw_nan() const {
      constexpr uint16_t kMinusInfinityBits = 0x8000 | kInfinityBits;
      const Shorts beyond = (most_positive > kInfinityBits) | (most_negative > kMinusInfinityBits);
      return lane_bits(Ints(beyond) != 0);
    }
  };

  template <class Blocks>
  bool scan(Blocks blocks, size_t count, float* maxima) const {
    const char* data = view_.data;
    for (size_t block = 0; block < count; block += kLanes) {
      Floats tops[kLanes];
      TS_UNROLL
      for (int i = 0; i < kLanes; ++i, data += Blocks::kBytes) tops[i] = blocks.lane_maxima(data);
      store(maxima + block, max_of_each(tops));
    }
    return blocks.saw_nan();
  }

  const char* address(size_t index) const { return view_.data + ptrdiff_t(index) * view_.stride; }

  template <class Item>
  void copy_items(size_t start, size_t count, Item* to) const {
    const char* from = address(start);
    const ptrdiff_t stride = view_.stride;
    if (stride == sizeof(Item)) return void(std::memcpy(to, from, count * sizeof(Item)));
    for (size_t i = 0; i < count; ++i) to[i] = load<Item>(from + ptrdiff_t(i) * stride);
  }

  void widen(const char* halves, float* to) const {
    if (view_.format == Format::kFloat16) {
      repeat<kBlock / kLanes>(
          [=](int i) { store(to + i * kLanes, read_float16(halves + 2 * i * kLanes)); });
    } else {
      repeat<kBlock / kLanes>(
          [=](int i) { store(to + i * kLanes, read_bfloat16(halves + 2 * i * kLanes)); });
    }
  }

  void copy(size_t block, float* buffer) const {
    const size_t start = block * kBlock, count = std::min(kBlock, view_.size - start);
    if (view_.format == Format::kFloat32) {
      copy_items(start, count, buffer);
    } else {
      uint16_t halves[kBlock] = {};
      copy_items(start, count, halves);
      widen(reinterpret_cast<const char*>(halves), buffer);
    }
    std::fill(buffer + count, buffer + kBlock, -kInfinity);
  }

  RowView view_ = {};
  size_t packed_blocks_ = 0;  // whole blocks whose scores are adjacent
  size_t plain_blocks_ = 0;   // those of them that can be read in place
};

}  // namespace tokensampler::TS_ISA
