#pragma once

#include <atomic>
#include <stdexcept>

#include "core/history.h"

namespace tokensampler {

// A draw updates a History with the GIL released, so one caller at a time may have it.
class SharedHistory {
 public:
  class Loan {
   public:
    explicit Loan(SharedHistory& shared) : shared_(shared) {
      if (shared.lent_.exchange(true)) {
        throw std::runtime_error("a Generation is one request, and two calls are using it at once");
      }
    }
    ~Loan() { shared_.lent_ = false; }
    Loan(const Loan&) = delete;

    History* get() const { return &shared_.history_; }
    History* operator->() const { return get(); }

   private:
    SharedHistory& shared_;
  };

 private:
  History history_;
  std::atomic<bool> lent_{false};
};

}  // namespace tokensampler
