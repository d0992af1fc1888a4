#pragma once

#include <vector>

#include "core/job.h"

namespace tokensampler {

// A plan.Plan, converted once.
struct Plan {
  std::vector<Step> steps;
  std::vector<double> settings;  // empty if they differ from row to row
};

}  // namespace tokensampler
