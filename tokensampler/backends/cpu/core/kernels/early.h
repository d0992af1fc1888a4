// A draw before the last cut is known. Where only the token is wanted, it is enough that every cut
// between a narrow and a wide one would give the same token, and mostly that is so.
#pragma once

#include "core/kernels/draw.h"

namespace tokensampler::TS_ISA {

// The draw that follows a cut, if nothing but temperatures stands between them.
struct ComingDraw {
  Key key;
  double temperature;
};

inline Mass sum_between(const float* weights, size_t begin, size_t end) {
  const Ints lanes = lane_numbers();
  return exact_sum(end - begin, [=](size_t i) {
    return or_zero(lanes < int32_t(end - begin - i), load(weights + begin + i));
  });
}

// A list's weights in the coming draw. Each is in one of the two arrays, and is 0 in the other.
struct SplitWeights {
  const float *sure, *doubtful;
};

inline SplitWeights split_weights(Workspace& work, const List& list, Cut narrow,
                                  const ComingDraw& draw) {
  float* const sure = work.values.reserve(list.size);
  float* const doubtful = work.doubtful.reserve(list.size);
  const int32_t* const ids = list.ids.data();
  const Scale scale(work.row.top(), draw.temperature);
  scale.each_weight(list.scores.data(), list.size, [&](size_t i, Floats unrounded) {
    const Floats weights = Scale::finished(unrounded);
    const Ints is_kept = narrow.keeps(load(&list.scores[i]), load<Ints>(ids + i));
    store(sure + i, or_zero(is_kept, weights)), store(doubtful + i, or_zero(~is_kept, weights));
  });
  return {sure, doubtful};
}

// The token, given that the cut keeps all that `narrow` does and nothing outside the list.
// A fork goes left more readily the more mass is on its left and the less on its right, so it is
// decided if both extremes of the doubtful mass agree.
inline std::optional<Cut> draw_early(Workspace& work, const List& list, Cut narrow,
                                     const ComingDraw& draw) {
  const auto [sure, doubtful] = split_weights(work, list, narrow, draw);
  const int32_t* const ids = list.ids.data();
  size_t low = 0, high = list.size;
  Mass all_sure = total_of(sure, high), all_doubtful = total_of(doubtful, high);
  while (high - low > 1) {
    const int bit = highest_bit(ids[low] ^ ids[high - 1]);
    const size_t middle =
        std::lower_bound(ids + low, ids + high, ids[high - 1] >> bit << bit) - ids;
    const Mass left = sum_between(sure, low, middle), right = all_sure - left;
    const Mass more_left = all_doubtful ? sum_between(doubtful, low, middle) : 0;
    const uint64_t word = draw.key.word(bit);
    if (goes_left(word, left, right + all_doubtful - more_left)) {
      high = middle, all_sure = left, all_doubtful = more_left;
    } else if (!goes_left(word, left + more_left, right)) {
      low = middle, all_sure = right, all_doubtful -= more_left;
    } else {
      return std::nullopt;
    }
  }
  expect(std::isfinite(list.scores[low]));
  return Cut{list.scores[low], ids[low]};
}

// The same once the forks have come down to one block. The cut keeps no more than `wide` does.
inline std::optional<Cut> draw_in_block(Workspace& work, size_t block, Cut narrow, Cut wide,
                                        const ComingDraw& draw) {
  const float* const scores = work.row.read(block);
  List& list = work.block;
  list.start(kBlock);
  {
    List::Appender out(list);
    for (size_t i = 0; i < kBlock; i += kLanes) {
      const Floats x = load(scores + i);
      out.add(x, work.row.ids_from(block * kBlock + i), lane_bits(x >= wide.score));
    }
  }
  list.finish();
  expect(list.size > 0);
  return draw_early(work, list, narrow, draw);
}

}  // namespace tokensampler::TS_ISA
