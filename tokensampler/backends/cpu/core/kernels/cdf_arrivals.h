// Keeping the earliest of a stream of arrivals, and putting them in order. Arrivals at the same
// time stay in the order in which they came.
#pragma once

#include <algorithm>
#include <utility>

#include "core/cdf.h"
#include "core/kernels/simd.h"

namespace tokensampler::TS_ISA {

constexpr size_t kFewArrivals = 16;  // for which an insertion sort is the quickest
constexpr int kMostDigitBits = 11;

inline int bit_width(uint64_t value) { return 64 - __builtin_clzll(value | 1); }

// Divides the span of some arrivals' times into at most 2^bits periods, numbered in order.
class Periods {
 public:
  Periods(const Arrival* items, size_t count, int bits) {
    uint64_t least = UINT64_MAX, most = 0;
    for (size_t i = 0; i < count; ++i) {
      least = lesser(least, items[i].time), most = greater(most, items[i].time);
    }
    start_ = least;
    shift_ = std::max(bit_width(most - least) - bits, 0);
  }

  uint32_t of(const Arrival& item) const { return uint32_t((item.time - start_) >> shift_); }
  uint64_t end_of(uint32_t period) const { return start_ + (uint64_t{period + 1} << shift_); }
  bool are_instants() const { return shift_ == 0; }

 private:
  uint64_t start_;
  int shift_;
};

inline void insertion_sort(Arrival* items, size_t count) {
  for (size_t i = 1; i < count; ++i) {
    const Arrival item = items[i];
    size_t place = i;
    for (; place > 0 && items[place - 1].time > item.time; --place) items[place] = items[place - 1];
    items[place] = item;
  }
}

// A radix sort on the two digits of the period's number.
inline void sort_by_period(Arrival* items, Arrival* spare, size_t count, const Periods periods,
                           int digit_bits) {
  const uint32_t base = 1u << digit_bits;
  const auto low = [=](const Arrival& item) { return periods.of(item) & (base - 1); };
  const auto high = [=](const Arrival& item) { return periods.of(item) >> digit_bits; };
  uint32_t low_places[1 << kMostDigitBits], high_places[1 << kMostDigitBits];
  std::fill_n(low_places, base, 0), std::fill_n(high_places, base, 0);
  for (size_t i = 0; i < count; ++i) ++low_places[low(items[i])], ++high_places[high(items[i])];
  for (uint32_t digit = 0, low_sum = 0, high_sum = 0; digit < base; ++digit) {
    low_sum += std::exchange(low_places[digit], low_sum);
    high_sum += std::exchange(high_places[digit], high_sum);
  }
  for (size_t i = 0; i < count; ++i) spare[low_places[low(items[i])]++] = items[i];
  for (size_t i = 0; i < count; ++i) items[high_places[high(spare[i])]++] = spare[i];
}

inline void sort_by_time(Arrival* items, Arrival* spare, size_t count) {
  constexpr int kSparseBits = 8;  // times bunch together, so there are many periods for each
  if (count > kFewArrivals) {
    const int digit_bits = std::min((bit_width(count) + kSparseBits) / 2, kMostDigitBits);
    const Periods periods(items, count, 2 * digit_bits);
    sort_by_period(items, spare, count, periods, digit_bits);
    if (periods.are_instants()) return;
    // A crowded period is divided again, which leaves only short moves to the insertion sort.
    for (size_t begin = 0; begin + kFewArrivals < count;) {
      const uint32_t period = periods.of(items[begin]);
      size_t end = begin + 1;
      if (periods.of(items[begin + kFewArrivals]) == period) {
        while (end < count && periods.of(items[end]) == period) ++end;
        sort_by_time(items + begin, spare, end - begin);
      }
      begin = end;
    }
  }
  insertion_sort(items, count);
}

class EarliestArrivals {
 public:
  // `memory` has room for arrivals_size(size, wanted), and at most `size` will arrive.
  EarliestArrivals(Arrival* memory, size_t size, size_t wanted)
      : items_(memory), spare_(memory + arrivals_size(size, wanted) / 2), wanted_(wanted) {}

  // No arrival that is added at this time or later is among those wanted.
  double deadline() const { return bit_cast<double>(deadline_); }

  // Makes room for kMostArrivalsAtOnce more, which may bring the deadline forward.
  void make_room() {
    if (count_ <= kArrivalsPerDraw * wanted_) return;
    drop_late_periods();
    if (2 * count_ <= (kArrivalsPerDraw + 1) * wanted_) return;
    sort_by_time(items_, spare_, count_);  // too many share the last period
    count_ = wanted_;
    deadline_ = items_[count_ - 1].time;
  }

  void add(const double* times, const uint32_t* indices, size_t count) {
    Arrival* end = items_ + count_;
    const uint64_t deadline = deadline_;
    for (size_t i = 0; i < count; ++i) {
      const uint64_t time = bit_cast<uint64_t>(times[i]);
      *end = {time, indices[i]};
      end += time < deadline;
    }
    count_ = end - items_;
  }

  // Writes the earliest indices in order, and says how many there are, up to the number wanted.
  size_t finish(uint32_t* found) {
    if (count_ > std::max(wanted_ + wanted_ / 4, kFewArrivals)) drop_late_periods();
    sort_by_time(items_, spare_, count_);
    const size_t count = std::min(count_, wanted_);
    for (size_t i = 0; i < count; ++i) found[i] = items_[i].index;
    return count;
  }

 private:
  // Keeps the fewest periods that hold the arrivals wanted.
  void drop_late_periods() {
    const size_t count = count_;
    const int bits = std::min(bit_width(count), kMostDigitBits);
    const Periods periods(items_, count, bits);
    uint32_t counts[1 << kMostDigitBits], last = 0;
    std::fill_n(counts, 1 << bits, 0);
    for (size_t i = 0; i < count; ++i) ++counts[periods.of(items_[i])];
    for (size_t kept = counts[0]; kept < wanted_;) kept += counts[++last];
    deadline_ = std::min(deadline_, periods.end_of(last));
    Arrival* end = items_;
    for (size_t i = 0; i < count; ++i) {
      const Arrival item = items_[i];
      *end = item;
      end += periods.of(item) <= last;
    }
    count_ = end - items_;
  }

  Arrival *items_, *spare_;
  size_t wanted_, count_ = 0;
  // The deadline is multiplied by rates that may be 0, so infinity would give NaN.
  uint64_t deadline_ = bit_cast<uint64_t>(double{kFloatMax});
};

}  // namespace tokensampler::TS_ISA
