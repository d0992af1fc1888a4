// A number for each distinct key, in time and memory that follow the number of keys.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tokensampler {

class Tally {
 public:
  struct Entry {
    int64_t key;
    size_t number;
  };

  void clear(size_t expected_keys = 0) {
    entries_.clear();
    make_room(expected_keys);
  }

  // The key's number, which starts at 0.
  size_t& operator[](int64_t key) {
    if (2 * entries_.size() >= places_.size()) make_room(2 * entries_.size());
    uint32_t& place = places_[place_of(key)];
    if (!place) entries_.push_back({key, 0}), place = uint32_t(entries_.size());
    return entries_[place - 1].number;
  }

  size_t get(int64_t key) const {
    const uint32_t place = places_.empty() ? 0 : places_[place_of(key)];
    return place ? entries_[place - 1].number : 0;
  }

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  static constexpr uint64_t kGolden = 0x9E3779B97F4A7C15u;

  // Where the key is, or else where it would go.
  size_t place_of(int64_t key) const {
    // Two rounds, since after one multiplication ids in certain even steps would all collide.
    const uint64_t mixed = uint64_t(key) * kGolden;
    size_t place = (mixed ^ mixed >> 32) * kGolden >> (64 - bits_);
    while (places_[place] && entries_[places_[place] - 1].key != key) {
      place = (place + 1) & (places_.size() - 1);
    }
    return place;
  }

  void make_room(size_t keys) {
    for (bits_ = 4; size_t{1} << bits_ < 2 * keys;) ++bits_;
    places_.assign(size_t{1} << bits_, 0);
    for (size_t i = 0; i < entries_.size(); ++i) places_[place_of(entries_[i].key)] = i + 1;
  }

  int bits_ = 0;
  std::vector<uint32_t> places_;  // open addressing: 1 + an index into entries_, or 0
  std::vector<Entry> entries_;
};

// A set of token ids as bits, so that a block can look up its own. It can also count them.
class TokenSet {
 public:
  // Empties it, with room for ids below `size`.
  void clear(size_t size) {
    bits_.assign((size + 63) / 64, 0);
    counts_.clear(), size_ = 0;
  }

  // For an id that there is room for, where nobody will ask for its count.
  void mark(size_t token) {
    size_ += ~bits_[token / 64] >> token % 64 & 1;
    bits_[token / 64] |= uint64_t{1} << token % 64;
  }

  void add(size_t token) {
    if (token / 64 >= bits_.size()) bits_.resize(token / 64 + 1);
    mark(token);
    ++counts_[token];
  }

  void remove(size_t token) {
    if (--counts_[token] == 0) bits_[token / 64] &= ~(uint64_t{1} << token % 64), --size_;
  }

  size_t size() const { return size_; }
  size_t words() const { return bits_.size(); }
  uint64_t word(size_t index) const { return index < bits_.size() ? bits_[index] : 0; }
  bool has(size_t token) const { return word(token / 64) >> token % 64 & 1; }
  size_t count(size_t token) const { return counts_.get(token); }

 private:
  std::vector<uint64_t> bits_;
  Tally counts_;
  size_t size_ = 0;
};

}  // namespace tokensampler
