// One row on its way through a plan.
//
// A row is a sequence of blocks, each with the maximum of its survivors, so that a step reads only
// the blocks that matter to it. At first the blocks are the caller's scores, seen through the
// overlay and the cut. Once few tokens are left they are gathered into a list, whose blocks take
// over; then an index is no longer an id, though both stay in the same order.
//
// A bitmask, or a penalty that only lowers scores, is deferred: it is applied in the blocks that
// get read. Until a block is settled, its maximum is then only an upper bound.
#pragma once

#include <optional>

#include "core/kernels/overlay.h"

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
  bool maxima_are_bounds() const { return overlay_.defers(); }
  double blocks_per_token() const {
    return overlay_.defers() ? overlay_.blocks_per_token(size()) : 1;
  }
  size_t live_blocks(float floor = -kFloatMax) const {
    Ints count = {};
    for (size_t i = 0, end = blocks(); i < end; i += kLanes) count -= load(maxima() + i) >= floor;
    return sum_of_lanes(count);
  }

  // A score that each block is known to hold, or -inf. It is the maximum from `floor` up.
  const float* known_maxima(float floor) {
    if (!maxima_are_bounds()) return maxima();
    each_block(floor, [&](size_t block) { return settle(block), true; });
    float* const known = known_.reserve(blocks());
    std::fill_n(known, blocks() + kBlock / 4, -kInfinity);
    each_block(-kFloatMax, [&](size_t block) {
      if (maxima_[block] >= floor || !overlay_.defers_in(block)) known[block] = maxima_[block];
      return true;
    });
    return known;
  }

  float top() {
    if (!top_) top_ = find_top();
    return *top_;
  }
  Scale scale() { return {top(), temperature}; }

  // A block's kBlock scores, with -inf for all that is masked or cut. Valid until the next read.
  TS_INLINE const float* read(size_t block) {
    const float* scores = source_.read(block, buffer_);
    return has_nan_ || !overlay_.empty() || !cut_.keeps_all() ? revise(block, scores) : scores;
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
      each_block(cut.score, [&](size_t block) __attribute__((always_inline)) {
        const float floor = id(block * kBlock) > cut.id ? above : cut.score;
        if (maxima()[block] < floor) return true;
        if (!maxima_are_bounds() || !gather_few(block, floor)) gather_block(block, floor);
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
    expect(!take({scores, Format::kFloat32, round_up(list_.size, kBlock), sizeof(float)}));
    source_.shorten(list_.size);
  }

  // Applies a cut that keeps the top token. Many survivors are cheaper left where they are. The cut
  // ends on a survivor or at the end of a block, so a block that keeps any token keeps its best.
  void keep(Cut cut) {
    if (cut.covers(cut_)) return;
    const float before = top();
    if (gather(cut, is_list_ ? SIZE_MAX : kFewTokens)) return adopt_list(), expect(top() == before);
    cut_ = cut;
    for (size_t block = 0; block < blocks(); block += kLanes) {
      const Floats tops = load(maxima() + block);
      const Ints first_ids = (lane_numbers() + int32_t(block)) << kBlockBits;
      store(maxima_.data() + block, cut.keeps(tops, first_ids) ? tops : splat(-kInfinity));
    }
  }

  // Masks what a grammar's bitmask forbids or does not reach. It must come before all other steps.
  void apply_mask(Bitmask mask) {
    overlay_.set_mask(mask), top_.reset();
    for (size_t block = 0, end = blocks(); block < end; ++block) {
      const size_t word = block * kWordsPerBlock;
      if (!(overlay_.allowed(word) | overlay_.allowed(word + 1))) maxima_[block] = -kInfinity;
    }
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
    const float score = overlay_.revise(index, source_.at(index));
    return cut_.covers({score, int32_t(index)}) ? score : -kInfinity;
  }

  float score_of(int64_t token) const {
    const std::optional<size_t> index = find(token);
    return index ? at(*index) : -kInfinity;
  }

  // Runs `edits(change)`, in which change(id, f) replaces a survivor's score by f(score). New
  // scores lie beside the caller's, and only those are written.
  template <class Edits>
  void edit(Edits edits) {
    prepare_for_edits();
    overlay_.allow_edits(blocks());
    edits([this](int64_t token, auto function) {
      const std::optional<size_t> index = find(token);
      const float before = index ? at(*index) : -kInfinity;
      if (before > -kInfinity) set(*index, before, function(before));
    });
    for (size_t first = 0; first < blocks(); first += kLanes) {
      const Floats tops = load(maxima() + first);
      each_bit(lane_bits(tops != tops), first, [&](size_t block) { measure(block); });
    }
  }

  // Replaces the score of each survivor in the set by function(score, id).
  template <class Function>
  void edit_each(const TokenSet& tokens, Function function) {
    edit([&](auto change) {
      const auto visit = [&](size_t token) {
        change(token, [&](float score) { return function(score, token); });
      };
      if (is_list_) {
        for (size_t index = 0; index < size(); ++index) {
          if (tokens.has(id(index))) visit(id(index));
        }
        return;
      }
      const size_t words = std::min(tokens.words(), blocks() * kWordsPerBlock);
      for (size_t word = 0; word < words; ++word) each_bit(tokens.word(word), word * 64, visit);
    });
  }

  // The penalty's set must stay as it is until the row is done.
  void penalize(const Penalty& penalty) {
    prepare_for_edits();
    if (is_list_ || !penalty.lowers()) return edit_each(*penalty.tokens, penalty);
    overlay_.defer(penalty);
    // A deferred penalty must leave each block's maximum an upper bound. It raises a score only by
    // flushing a negative subnormal to zero, so measure the blocks whose maximum is one.
    for (size_t block = 0; block < blocks(); block += kLanes) {
      const Floats tops = load(maxima() + block);
      if (const unsigned bits = lane_bits((tops < 0) & (tops > -kLeastNormal))) {
        each_bit(bits, block, [&](size_t own) { measure(own); });
      }
    }
  }

 private:
  static constexpr float kStale = std::numeric_limits<float>::quiet_NaN();

  bool take(const RowView& view) {
    source_ = Source(view);
    overlay_.clear(), cut_ = {}, gathered_.reset(), top_.reset();
    std::fill_n(maxima_.reserve(blocks()) + blocks(), kBlock / 4, -kInfinity);
    return source_.find_maxima(maxima_.data());
  }

  void prepare_for_edits() {
    // The cut is applied as blocks are read, so it would judge the edited scores. Apply it now.
    if (!cut_.keeps_all()) gather(Cut{}), adopt_list();
    gathered_.reset(), top_.reset();
  }

  void measure(size_t block) {
    maxima_[block] = max_of(read(block), kBlock);
    expect(!std::isnan(maxima_[block]));
  }

  float settle(size_t block) {
    const float bound = maxima_[block];
    if (overlay_.defers_in(block)) measure(block);
    // A score that another thread has raised could lie above the top, where no weight is defined.
    expect(maxima_[block] <= bound);
    return maxima_[block];
  }

  // Settles the block with the highest bound, and then each whose bound beats the best so far.
  float find_top() {
    float top = max_of(maxima(), round_up(blocks(), kLanes));
    if (!maxima_are_bounds() || top == -kInfinity) return top;
    each_block(top, [&](size_t block) { return top = settle(block), false; });
    for (size_t first = 0, end = blocks(); first < end; first += kLanes) {
      each_bit(lane_bits(load(maxima() + first) > top), first, [&](size_t block) {
        if (maxima_[block] > top) top = std::max(top, settle(block));
      });
    }
    return top;
  }

  void set(size_t index, float before, float after) {
    overlay_.replace(index, after);
    float& maximum = maxima_[index / kBlock];
    maximum = after >= maximum ? after : before == maximum ? kStale : maximum;
  }

  const float* revise(size_t block, const float* scores) {
    if (!overlay_.empty()) scores = overlay_.revise(block, scores, buffer_);
    if (!has_nan_ && cut_.keeps_all()) return scores;
    // One comparison masks NaN and all below the cut. Ties rank by id, so in the blocks after the
    // cut's own they are cut too, and the floor is one step higher.
    const size_t last_tie = size_t(cut_.id);
    const float floor = block * kBlock > last_tie ? next_above(cut_.score) : cut_.score;
    for (size_t i = 0; i < kBlock; i += kLanes) {
      const Floats x = load(scores + i);
      store(buffer_ + i, x >= floor ? x : splat(-kInfinity));
    }
    if (last_tie / kBlock == block) {
      std::replace(buffer_ + last_tie % kBlock + 1, buffer_ + kBlock, cut_.score, -kInfinity);
    }
    return buffer_;
  }

  // What is deferred raises no score, so only those that reach the floor as they lie have to be
  // revised, with the ones that were replaced. False if there are too many for that to pay.
  TS_INLINE bool gather_few(size_t block, float floor) {
    constexpr int kFew = 12;
    const float* scores = source_.read(block, buffer_);
    const float least = std::abs(floor) < kLeastNormal ? -kLeastNormal : floor;
    uint64_t candidates[kWordsPerBlock];
    int count = 0;
    for (size_t i = 0, word = block * kWordsPerBlock; i < kWordsPerBlock; ++i, ++word) {
      const uint64_t high = bits_at_least(scores + i * 64, least) & overlay_.allowed(word);
      count += __builtin_popcountll(candidates[i] = high | overlay_.edited(word));
    }
    if (count > kFew) return false;
    for (size_t i = 0; i < kWordsPerBlock; ++i) {
      each_bit(candidates[i], i * 64, [&](size_t place) {
        const int32_t token = int32_t(block * kBlock + place);
        const float score = overlay_.revise(token, scores[place]);
        spare_.push(score, token);
        spare_.size -= !(score >= floor && cut_.covers({score, token}));
      });
    }
    return true;
  }

  TS_INLINE void gather_block(size_t block, float floor) {
    constexpr int kFew = 4;  // up to this many of 64 scores are cheaper picked out one by one
    const float* scores = read(block);
    List::Appender out(spare_);
    for (size_t first = block * kBlock; first < (block + 1) * kBlock; first += 64, scores += 64) {
      uint64_t bits = bits_at_least(scores, floor);
      if (is_list_ || __builtin_popcountll(bits) > kFew) {
        for (size_t i = 0; i < 64; i += kLanes, bits >>= kLanes) {
          out.add(load(scores + i), ids_from(first + i), bits & ((1 << kLanes) - 1));
        }
      } else {
        out.add_few<kFew>(scores, int32_t(first), bits);
      }
    }
  }

  Source source_;
  Overlay overlay_;
  Scratch<float> maxima_, known_;
  std::optional<float> top_;  // found when it is first asked for
  bool has_nan_ = false, is_list_ = false;
  Cut cut_;  // never set on a list
  List list_, spare_;
  std::optional<Cut> gathered_;  // what spare_ holds
  alignas(64) float buffer_[kBlock];
};

}  // namespace tokensampler::TS_ISA
