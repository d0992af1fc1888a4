// Copies one rival after another over each target, from a thread and from a timer's signal. The
// signal lands in the middle of a kernel even on a machine that has no core to spare.
#pragma once

#include <sys/time.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "pipe.h"

class Writer {
 public:
  struct Race {
    const Array &target, &rivals;  // there may be no rivals
  };

  Writer(std::vector<Race> races, int signals) : races_(std::move(races)), enough_(signals) {
    current_ = this;
    std::signal(SIGALRM, [](int) { current_->on_signal(); });
    set_timer(kMicrosecondsPerSignal);
    thread_ = std::thread([this] {
      while (signals_ < enough_ / 2) copy();
    });
  }

  ~Writer() {
    thread_.join();
    set_timer(0);
    std::signal(SIGALRM, SIG_IGN);
  }

  bool is_done() const { return signals_ >= enough_; }

 private:
  static constexpr int kMicrosecondsPerSignal = 200;
  static constexpr int kStuck = 25'000;  // signals in one call, which take five seconds at least

  static void set_timer(int microseconds) {
    const itimerval timer = {{0, microseconds}, {0, microseconds}};
    setitimer(ITIMER_REAL, &timer, nullptr);
  }

  void on_signal() {
    constexpr char kMessage[] = "a call did not return\n";
    copy();
    if (++signals_ > enough_ + kStuck) _exit(write(STDERR_FILENO, kMessage, sizeof kMessage - 1));
  }

  void copy() {
    const size_t turn = copies_++;
    for (const auto& [target, rivals] : races_) {
      if (!rivals.item_size) continue;
      const char* rival = rivals.items<char>() + turn % rivals.shape[0] * target.bytes;
      std::memcpy(target.items<char>(), rival, target.bytes);
    }
  }

  static inline Writer* current_;
  const std::vector<Race> races_;
  const int enough_;
  std::atomic<int> signals_{0};
  std::atomic<size_t> copies_{0};
  std::thread thread_;
};
