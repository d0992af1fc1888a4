#include "core/job.h"

#include <stdexcept>
#include <utility>

#include "core/threads.h"

namespace tokensampler {

Step::Step(Op kind, std::vector<int32_t> token_ids, std::vector<double> amounts)
    : op(kind), ids(std::move(token_ids)), values(std::move(amounts)) {
  if (op != Op::kDry) return;
  for (auto start = ids.begin(), end = start; end != ids.end(); ++end) {
    if (*end < 0) breakers.emplace_back(start, end), start = end + 1;
  }
}

void run(const Job& job) {
  const Scores& scores = job.batch.scores;
  if (scores.width() == 0 || scores.width() >= kVocabularyLimit) {
    throw std::invalid_argument("a row must have 1 to 2^24 - 1 scores");
  }
  parallel_for(scores.rows(), scores.width(),
               [&](size_t begin, size_t end) { TS_BEST(run_rows)(job, begin, end); });
}

}  // namespace tokensampler
