// Everything that one thread needs to sample a row. It is kept for the next call.
#pragma once

#include <atomic>
#include <vector>

#include "core/kernels/ledger.h"
#include "core/kernels/select.h"
#include "core/kernels/tally.h"

namespace tokensampler::TS_ISA {

struct Workspace {
  Row row;
  Ledger ledger;
  Selector selector;
  Scratch<float> weights, values;
  Scratch<Mass> cdf;
  std::vector<Cut> ranked;
  std::vector<int64_t> recent;
  Scratch<size_t> matches;
  Tally tally;
};

// Borrows a workspace from a shelf without a lock, so that neither a thread nor a fork can block
// it.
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
      Workspace* empty = nullptr;
      if (place.compare_exchange_strong(empty, workspace_)) return;
    }
    delete workspace_;
  }

  BorrowedWorkspace(const BorrowedWorkspace&) = delete;
  Workspace& operator*() const { return *workspace_; }

 private:
  static inline std::atomic<Workspace*> shelf_[64] = {};
  Workspace* workspace_;
};

}  // namespace tokensampler::TS_ISA
