#pragma once

#include <vector>

#include "core/threads.h"
#include "math/optim.h"

namespace torchfast::cpu {

// For each segment of an Optim, the averages to update with it.
struct OptimAverages {
  explicit OptimAverages(std::vector<FusedAverages> entries) : entries(std::move(entries)) {}

  std::vector<FusedAverages> entries;
};

// The stages of a step: see math/optim.h. Each takes one gradient, or null, per segment.
class Optim {
 public:
  using Gradients = std::vector<const void*>;

  explicit Optim(std::vector<OptimSegment> segments);

  void decide(const Gradients& gradients, const StepOptions& options, StepRecord* record);
  // Writes each segment's part of the sum of squares that `decide` last computed.
  void write_squares(double* sums) const;
  // Runs the second and the third stage. `record` and `averages` may be null.
  void step(const Gradients& gradients, const std::vector<GroupOptions>& groups,
            const StepRecord* record, const OptimAverages* averages, const EmaStepSource& ema_step);
  void move_weights(size_t segment, void* weights) { segments_.at(segment).weights = weights; }

 private:
  double sum_squares(const Gradients& gradients);

  std::vector<OptimSegment> segments_;
  std::vector<Coefficients> coefficients_;
  JointRange noise_groups_, chunks_;
  std::vector<int64_t> first_chunk_;  // of each segment
  std::vector<double> chunk_sums_;
};

}  // namespace torchfast::cpu
