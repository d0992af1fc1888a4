// Everything that one thread needs to sample a row. It is kept for the next call.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "core/kernels/ledger.h"
#include "core/kernels/sample.h"
#include "core/kernels/select.h"

namespace tokensampler::TS_ISA {

struct Workspace {
  Row row;
  Ledger ledger, second_ledger;
  Selector selector;
  Sample sample;
  List block;  // the last one of an early draw
  Scratch<float> weights, values, doubtful;
  Scratch<Mass> cdf;
  std::vector<Cut> ranked;
  Tokens recent, found;
  Scratch<size_t> matches;
  Tally tally;
  std::deque<TokenSet> sets;
  size_t sets_in_use = 0;
  size_t width = 0;    // of the row, less its padding ids
  size_t largest = 0;  // of the rows and histories so far, which the memory held follows

  void start(size_t row_width, size_t history_length) {
    width = row_width, sets_in_use = 0;
    largest = std::max({largest, width, history_length});
  }
};

// Borrows a workspace from a shelf without a lock, so that neither a thread nor a fork can block
// it. One that has served more than any real vocabulary is freed instead of put back.
class BorrowedWorkspace {
 public:
  BorrowedWorkspace() {
    for (std::atomic<Workspace*>& place : shelf_) {
      if (place.load(std::memory_order_relaxed) && (workspace_ = place.exchange(nullptr))) return;
    }
    workspace_ = new Workspace;
  }

  ~BorrowedWorkspace() {
    for (std::atomic<Workspace*>& place : shelf_) {
      if (workspace_->largest > kLargestKept) break;
      Workspace* empty = nullptr;
      if (place.compare_exchange_strong(empty, workspace_)) return;
    }
    delete workspace_;
  }

  BorrowedWorkspace(const BorrowedWorkspace&) = delete;
  Workspace& operator*() const { return *workspace_; }

 private:
  static constexpr size_t kLargestKept = size_t{1} << 20;
  static inline std::atomic<Workspace*> shelf_[64] = {};
  Workspace* workspace_;
};

}  // namespace tokensampler::TS_ISA
