// Cuts, and lists of the tokens that a cut leaves.
#pragma once

#include <memory>
#include <stdexcept>
#include <utility>

#include "core/kernels/arithmetic.h"
#include "core/kernels/source.h"

namespace tokensampler::TS_ISA {

// The caller's scores are read more than once, and another thread may write to them in between.
// So whatever a loop or an index needs of them is checked, and the row is then started again.
struct ScoresChanged : std::logic_error {
  ScoresChanged() : std::logic_error("the native core found its own copy of a row changed") {}
};

inline void expect(bool as_read_before) {
  if (__builtin_expect(!as_read_before, false)) throw ScoresChanged();
}

// Memory that is kept from call to call and is not initialised: pages that no call touches cost
// nothing. There is a spare block at the end for vectors to spill into.
template <class T>
class Scratch {
 public:
  // The contents are lost if it has to grow.
  T* reserve(size_t count) {
    if (count + kBlock > capacity_) {
      items_.reset(new T[count + kBlock]);
      capacity_ = count + kBlock;
    }
    return data();
  }

  T* data() const { return items_.get(); }
  T& operator[](size_t index) const { return items_[index]; }

 private:
  std::unique_ptr<T[]> items_;
  size_t capacity_ = 0;
};

// A prefix of the ranking: every score above `score`, and its ties up to `id`.
struct Cut {
  static constexpr int32_t kAllTies = INT32_MAX;

  float score = -kFloatMax;
  int32_t id = kAllTies;

  bool keeps_all() const { return score == -kFloatMax && id == kAllTies; }
  bool covers(Cut other) const {
    return other.score > score || (other.score == score && other.id <= id);
  }
  TS_INLINE Ints keeps(Floats scores, Ints ids) const {
    return (scores > score) | ((scores == score) & (ids <= id));
  }
  Cut with_ties(bool wanted = true) const { return {score, wanted ? kAllTies : id}; }
};

inline Cut wider(Cut a, Cut b) { return a.covers(b) ? a : b; }

// Tokens in the order of their ids.
struct List {
  Scratch<float> scores;
  Scratch<int32_t> ids;
  size_t size = 0;

  void start(size_t capacity) { scores.reserve(capacity), ids.reserve(capacity), size = 0; }

  void push(float score, int32_t id) { scores[size] = score, ids[size++] = id; }

  // Appends chosen lanes for as long as it lives. They may be the list's own, from further on.
  class Appender {
   public:
    explicit Appender(List& list)
        : list_(list), scores_(list.scores.data()), ids_(list.ids.data()), size_(list.size) {}
    ~Appender() { list_.size = size_; }

    TS_INLINE void add(Floats scores, Ints ids, unsigned bits) {
      store(scores_ + size_, pack(scores, bits));
      store(ids_ + size_, pack(ids, bits));
      size_ += lane_count(bits);
    }

    // The same for at most kMost of 64 neighbours. All are written and only those chosen are
    // counted, since a branch on their number would be mispredicted.
    template <int kMost>
    TS_INLINE void add_few(const float* scores, int32_t first_id, uint64_t bits) {
      const size_t count = __builtin_popcountll(bits);
      repeat<kMost>([&](int n) {
        const int i = __builtin_ctzll(bits | uint64_t{1} << 63);
        scores_[size_ + n] = scores[i], ids_[size_ + n] = first_id + i;
        bits &= bits - 1;
      });
      size_ += count;
    }

   private:
    List& list_;
    float* scores_;
    int32_t* ids_;
    size_t size_;
  };

  // Masks the rest of the last block, so that whole vectors can be read.
  void finish() {
    const size_t padding = round_up(size, kBlock) - size;
    std::fill_n(scores.data() + size, padding, -kInfinity);
    std::fill_n(ids.data() + size, padding, INT32_MAX);
  }

  // Keeps the tokens whose `values`, which are the scores or stand beside them, pass the cut.
  void keep(const float* values, Cut cut) {
    {
      const size_t count = std::exchange(size, 0);
      Appender out(*this);
      for (size_t i = 0; i < count; i += kLanes) {
        const Ints own = load<Ints>(&ids[i]);
        out.add(load(&scores[i]), own, lane_bits(cut.keeps(load(values + i), own)));
      }
    }
    finish();
  }

  void keep(Cut cut) { keep(scores.data(), cut); }

  // Each token's weight, and 0 for the padding.
  const float* weigh(Scale scale, Scratch<float>& out) const {
    scale.weigh(scores.data(), size, out.reserve(size));
    return out.data();
  }
};

inline Mass total_of(const float* weights, size_t count) {
  return exact_sum(count, [=](size_t i) { return load(weights + i); });
}

}  // namespace tokensampler::TS_ISA
