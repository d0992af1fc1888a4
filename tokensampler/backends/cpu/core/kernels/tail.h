// The token after a top-p whose cut may lie anywhere in the row's tail.
//
// A lower bound on the total shows which of the head is surely kept. Each fork is taken by that
// mass alone, and stands if all that the other side holds could not turn it. So the tail is
// measured only as far as a draw with no cut would measure it.
#pragma once

#include "core/kernels/early.h"

namespace tokensampler::TS_ISA {

// Whether these blocks are shown to weigh less than `room`. A close call is not worth deciding.
inline bool weigh_less(Ledger& ledger, size_t begin, size_t end, double room) {
  constexpr double kLeastLead = 0.1, kOfLead = 0.75;
  for (;;) {
    const Bounds mass = ledger.bounds(begin, end);
    if (mass.upper() < room) return true;
    const double lead = room - mass.lower;
    if (!(lead > kLeastLead * room)) return false;
    ledger.tighten(begin, end, kOfLead * lead);
  }
}

// The token, given only that the cut keeps all that `narrow` does. The ledger has all that the head
// lacks, at the draw's temperature. The row must not be a list.
inline std::optional<Cut> draw_beside_tail(Workspace& work, const List& head, Cut narrow,
                                           Ledger& tail, const ComingDraw& draw) {
  const auto [sure, doubtful] = split_weights(work, head, narrow, draw);
  const int32_t* const ids = head.ids.data();
  size_t low = 0, high = work.row.blocks(), first = 0, end = head.size;
  while (high - low > 1) {
    const int bit = highest_bit(low ^ (high - 1));
    const size_t middle = low + (size_t{1} << bit);
    const size_t split = std::lower_bound(ids + first, ids + end, int32_t(middle * kBlock)) - ids;
    const Mass left = sum_between(sure, first, split), right = sum_between(sure, split, end);
    const uint64_t word = draw.key.word(bit + kBlockBits);
    const double u = double(word) * 0x1p-64, v = (double(~word) + 1) * 0x1p-64;
    // The fork goes left if u * right < v * left.
    if (goes_left(word, left, right)) {
      const Mass against = right + sum_between(doubtful, split, end);
      const double room = v * double(left) / u / Ledger::kSafe - double(against);
      if (!weigh_less(tail, middle, high, room)) return std::nullopt;
      high = middle, end = split;
    } else {
      const Mass against = left + sum_between(doubtful, first, split);
      const double room = u * double(right) / v / Ledger::kSafe - double(against);
      if (!weigh_less(tail, low, middle, room)) return std::nullopt;
      low = middle, first = split;
    }
  }
  return draw_in_block(work, low, narrow, Cut{}, draw);
}

}  // namespace tokensampler::TS_ISA
