// One row on its way through a plan.
//
// A row is a sequence of blocks, each with the maximum of its survivors, so that a step reads only
// the blocks that matter to it. At first the blocks are the caller's scores, seen through the
// bitmask, the edits and the cut. Once few tokens are left they are gathered into a list, whose
// blocks take over; then an index is no longer an id, though both stay in the same order.
#pragma once

#include <optional>

#include "core/kernels/list.h"

namespace tokensampler::TS_ISA {

class Row {
 public:
  static constexpr size_t kFewTokens = 4 * kBlock;

  double temperature = 1;

  // Starts on the caller's scores, and says whether they hold NaN.
  bool open(const RowView& view) {
    temperature = 1;
    is_list_ = false;
    return has_nan_ = take(view);
  }

  size_t size() const { return source_.size(); }
  size_t blocks() const { return source_.blocks(); }
  size_t length(size_t block) const { return std::min(kBlock, size() - block * kBlock); }
  bool is_list() const { return is_list_; }
  const int32_t* list_ids() const { return list_.ids.data(); }
  int32_t id(size_t index) const { return is_list_ ? list_.ids[index] : int32_t(index); }

  // -inf for a block without survivors, and so padded for Scale::each_weight.
  const float* maxima() const { return maxima_.data(); }
  size_t live_blocks() const {
    Ints count = {};
    for (size_t i = 0, end = blocks(); i < end; i += kLanes)
      count -= load(maxima() + i) > -kInfinity;
    return sum_of_lanes(count);
  }
  float top() const { return top_; }
  Scale scale() const { return {top_, temperature}; }

  // A block's kBlock scores, with -inf for all that is masked or cut. Valid until the next read.
  TS_INLINE const float* read(size_t block) {
    const float* scores = source_.read(block, buffer_);
    return has_nan_ || mask_ || edited_ || !cut_.keeps_all() ? revise(block, scores) : scores;
  }

  // Calls visit(block) for each block whose maximum is at least `floor`, until it returns false.
  template <class Visit>
  TS_INLINE void each_block(float floor, Visit visit) const {
    for (size_t first = 0, end = blocks(); first < end; first += kLanes) {
      for (unsigned bits = lane_bits(load(maxima() + first) >= floor); bits; bits &= bits - 1) {
        if (!visit(first + __builtin_ctz(bits))) return;
      }
    }
  }

  // Calls visit(scores, count, first index) for the same blocks. Whole vectors may be read.
  template <class Visit>
  TS_INLINE void read_each(float floor, Visit visit) {
    each_block(floor, [&](size_t block) {
      return visit(read(block), length(block), block * kBlock), true;
    });
  }

  // The ids of a vector of indices.
  TS_INLINE Ints ids_from(size_t index) const {
    return is_list_ ? load<Ints>(list_ids() + index) : lane_numbers() + int32_t(index);
  }

  // The survivors that a cut would keep, or null if they are many more than `limit`. The list is
  // valid until the row next changes or gathers.
  List* gather(Cut cut, size_t limit = SIZE_MAX) {
    if (!gathered_ || !gathered_->covers(cut)) {
      new_list(size());
      const float above = next_above(cut.score);
      each_block(cut.score, [&](size_t block) {
        const float floor = id(block * kBlock) > cut.id ? above : cut.score;
        if (maxima()[block] >= floor) gather_block(block, floor);
        return spare_.size <= limit;
      });
      if (spare_.size > limit) return nullptr;
      spare_.finish();
      gathered_ = cut.with_ties();
    }
    if (!cut.covers(*gathered_)) spare_.keep(cut);
    gathered_ = cut;
    return &spare_;
  }

  // An empty list for the caller to fill. It takes the place of the one that `gather` gave.
  List& new_list(size_t capacity) {
    gathered_.reset();
    spare_.start(capacity);
    return spare_;
  }

  // From now on the row is the finished list that `gather` or `new_list` gave.
  void adopt_list() {
    std::swap(list_, spare_);
    is_list_ = true, has_nan_ = false;
    const char* scores = reinterpret_cast<const char*>(list_.scores.data());
    take({scores, Format::kFloat32, round_up(list_.size, kBlock), sizeof(float)});
    source_.shorten(list_.size);
  }

  // Applies a cut that keeps the top token. Many survivors are cheaper left where they are.
  void keep(Cut cut) {
    if (cut.covers(cut_)) return;
    if (gather(cut, is_list_ ? SIZE_MAX : kFewTokens)) return adopt_list();
    cut_ = cut;
    for (size_t block = 0; block < blocks(); block += kLanes) {
      const Floats tops = load(maxima() + block);
      const Ints first_ids = (lane_numbers() + int32_t(block)) << kBlockBits;
      store(maxima_.data() + block, cut.keeps(tops, first_ids) ? tops : splat(-kInfinity));
    }
    const size_t own = size_t(cut.id) / kBlock;  // its ties may all lie beyond the cut
    if (own < blocks()) maxima_[own] = max_of(read(own), kBlock);
  }

  // Masks what a grammar's bitmask forbids or does not reach. It must come before all other steps.
  void apply_mask(const int32_t* words, size_t count) {
    static constexpr int32_t kNoWords[1] = {};
    mask_ = count ? words : kNoWords, mask_words_ = count;
    for (size_t block = 0; block < blocks(); ++block) {
      int32_t any = 0, all = -1;
      for (size_t i = 0; i < kBlock / 32; ++i)
        any |= mask_word(block, i), all &= mask_word(block, i);
      if (all != -1) maxima_[block] = any ? max_of(read(block), kBlock) : -kInfinity;
    }
    find_top();
  }

  // The first index from `low` to `high` whose id is at least `token`, which some id there is.
  size_t first_index_from(int64_t token, size_t low, size_t high) const {
    if (!is_list_) return size_t(token);
    return std::lower_bound(list_ids() + low, list_ids() + high, token) - list_ids();
  }

  // The index of an id, unless the row has dropped it or never had it.
  std::optional<size_t> find(int64_t token) const {
    if (size() == 0 || token > id(size() - 1)) return std::nullopt;
    const size_t index = first_index_from(token, 0, size());
    return id(index) == token ? std::optional(index) : std::nullopt;
  }

  float at(size_t index) const {
    const float score =
        edited_ && edited_bits_[index / 64] >> index % 64 & 1 ? edits_[index] : source_.at(index);
    const bool allowed = !mask_ || mask_word(0, index / 32) >> index % 32 & 1;
    return allowed && cut_.covers({score, int32_t(index)}) ? score : -kInfinity;
  }

  // Runs `edits(change)`, in which change(id, f) replaces a survivor's score by f(score). New
  // scores lie beside the caller's, and only those are written.
  template <class Edits>
  void edit(Edits edits) {
    if (!cut_.keeps_all()) gather(Cut{}), adopt_list();  // else a cut would judge the new scores
    if (!edited_) {
      std::fill_n(edited_bits_.reserve(blocks() * kBlock / 64), blocks() * kBlock / 64, 0);
      edits_.reserve(size());
      edited_ = true;
    }
    gathered_.reset();
    edits([this](int64_t token, auto function) {
      const std::optional<size_t> index = find(token);
      const float before = index ? at(*index) : -kInfinity;
      if (before > -kInfinity) set(*index, before, function(before));
    });
    for (size_t first = 0; first < blocks(); first += kLanes) {
      const Floats tops = load(maxima() + first);
      for (unsigned bits = lane_bits(tops != tops); bits; bits &= bits - 1) {
        const size_t block = first + __builtin_ctz(bits);
        maxima_[block] = max_of(read(block), kBlock);
      }
    }
    find_top();
  }

 private:
  static constexpr float kStale = std::numeric_limits<float>::quiet_NaN();

  bool take(const RowView& view) {
    source_ = Source(view);
    mask_ = nullptr, edited_ = false, cut_ = {}, gathered_.reset();
    std::fill_n(maxima_.reserve(blocks()) + blocks(), kBlock / 4, -kInfinity);
    const bool has_nan = source_.find_maxima(maxima_.data());
    find_top();
    return has_nan;
  }

  void find_top() { top_ = max_of(maxima(), round_up(blocks(), kLanes)); }

  int32_t mask_word(size_t block, size_t i) const {
    const size_t word = block * (kBlock / 32) + i;
    return word < mask_words_ ? mask_[word] : 0;
  }

  void set(size_t index, float before, float after) {
    edits_[index] = after;
    edited_bits_[index / 64] |= uint64_t{1} << index % 64;
    float& maximum = maxima_[index / kBlock];
    maximum = after >= maximum ? after : before == maximum ? kStale : maximum;
  }

  const float* revise(size_t block, const float* scores) {
    const size_t first = block * kBlock;
    if (edited_) {
      for (size_t word = first / 64; word < (first + kBlock) / 64; ++word) {
        for (uint64_t bits = edited_bits_[word]; bits; bits &= bits - 1) {
          if (scores != buffer_) scores = std::copy_n(scores, kBlock, buffer_) - kBlock;
          const size_t index = word * 64 + __builtin_ctzll(bits);
          buffer_[index - first] = edits_[index];
        }
      }
    }
    if (mask_) {
      const Words lanes = (Words{} + 1) << Words(lane_numbers());
      for (size_t word = 0; word < kBlock / 32; ++word) {
        const Words allowed = Words{} + uint32_t(mask_word(block, word));
        TS_UNROLL
        for (int bit = 0; bit < 32; bit += kLanes) {
          const size_t i = word * 32 + bit;
          store(buffer_ + i, (allowed & lanes << bit) == 0 ? splat(-kInfinity) : load(scores + i));
        }
      }
      scores = buffer_;
    }
    if (!has_nan_ && cut_.keeps_all()) return scores;
    // NaN fails the comparison too. Ties fail it in the blocks after the cut's own.
    const size_t last_tie = size_t(cut_.id);
    const float floor = first > last_tie ? next_above(cut_.score) : cut_.score;
    for (size_t i = 0; i < kBlock; i += kLanes) {
      const Floats x = load(scores + i);
      store(buffer_ + i, x >= floor ? x : splat(-kInfinity));
    }
    if (last_tie / kBlock == block) {
      std::replace(buffer_ + last_tie % kBlock + 1, buffer_ + kBlock, cut_.score, -kInfinity);
    }
    return buffer_;
  }

  TS_INLINE void gather_block(size_t block, float floor) {
    constexpr int kFew = 8;  // up to this many of 64 scores are cheaper picked out one by one
    const float* scores = read(block);
    for (size_t start = 0; start < length(block); start += 64, scores += 64) {
      const size_t first = block * kBlock + start;
      uint64_t bits = bits_at_least(scores, floor);
      if (__builtin_popcountll(bits) > kFew) {
        List::Appender out(spare_);
        for (size_t i = 0; i < 64; i += kLanes, bits >>= kLanes) {
          out.add(load(scores + i), ids_from(first + i), bits & ((1 << kLanes) - 1));
        }
        continue;
      }
      // Mostly there are none, one or two, and a branch on which would be mispredicted.
      const size_t end = spare_.size + __builtin_popcountll(bits);
      const auto take_next = [&] {
        const size_t i = __builtin_ctzll(bits | uint64_t{1} << 63);
        spare_.push(scores[i], id(first + i));
        bits &= bits - 1;
      };
      take_next(), take_next();
      while (bits) take_next();
      spare_.size = end;
    }
  }

  Source source_;
  Scratch<float> maxima_;
  float top_ = 0;
  bool has_nan_ = false, is_list_ = false, edited_ = false;
  const int32_t* mask_ = nullptr;
  size_t mask_words_ = 0;
  Scratch<uint64_t> edited_bits_;
  Scratch<float> edits_;
  Cut cut_;  // never set on a list
  List list_, spare_;
  std::optional<Cut> gathered_;  // what spare_ holds
  alignas(64) float buffer_[kBlock];
};

}  // namespace tokensampler::TS_ISA
