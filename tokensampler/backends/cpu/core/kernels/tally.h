// A number for each distinct token of a history, in time and memory that follow the history.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/isa.h"

namespace tokensampler::TS_ISA {

class Tally {
 public:
  struct Entry {
    int64_t token;
    size_t number;
  };

  void start(size_t most_tokens) {
    for (bits_ = 4; size_t{1} << bits_ < 2 * most_tokens;) ++bits_;
    places_.assign(size_t{1} << bits_, 0);
    entries_.clear();
  }

  size_t& operator[](int64_t token) {
    // Two rounds, since after one multiplication ids in certain even steps would all collide.
    const uint64_t mixed = uint64_t(token) * kGolden;
    size_t place = (mixed ^ mixed >> 32) * kGolden >> (64 - bits_);
    for (; places_[place]; place = (place + 1) & (places_.size() - 1)) {
      Entry& entry = entries_[places_[place] - 1];
      if (entry.token == token) return entry.number;
    }
    entries_.push_back({token, 0});
    places_[place] = uint32_t(entries_.size());
    return entries_.back().number;
  }

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  static constexpr uint64_t kGolden = 0x9E3779B97F4A7C15u;

  int bits_ = 0;
  std::vector<uint32_t> places_;  // open addressing: 1 + an index into entries_, or 0
  std::vector<Entry> entries_;
};

}  // namespace tokensampler::TS_ISA
