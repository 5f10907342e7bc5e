#pragma once

#include "cuda/table.h"
#include "math/optim.h"

namespace torchfast::cuda {

// For each segment of an Optim, the averages to update with it. The table lives on the device.
class OptimAverages {
 public:
  struct Entry {
    FusedAverages averages;
    bool aligned;
  };

  OptimAverages(std::shared_ptr<Workspace> workspace, const std::vector<FusedAverages>& entries);

  // Returns the table, and records that the current stream uses it.
  const Entry* entries() const { return workspace_->stream(), entries_; }

 private:
  std::shared_ptr<Workspace> workspace_;
  const Entry* entries_;
};

// The stages of a step: see math/optim.h. Each takes one gradient, or null, per segment. No method
// synchronizes.
//
// Gradients are reallocated at nearly every step, so their addresses are not in the table. They are
// arguments of each launch, which covers a batch of up to 448 parameters of one dtype, rule and
// format.
class Optim {
 public:
  using Gradients = std::vector<const void*>;

  // The segments must be in the order of their groups.
  Optim(std::shared_ptr<Workspace> workspace, const std::vector<OptimSegment>& segments);

  void decide(const Gradients& gradients, const StepOptions& options, StepRecord* record) const;
  // Writes each nonempty segment's part of the sum of squares that `decide` last computed.
  void write_squares(double* sums) const;
  // Runs the second and the third stage. `record` and `averages` may be null.
  void step(const Gradients& gradients, const std::vector<GroupOptions>& groups,
            const StepRecord* record, const OptimAverages* averages,
            const EmaStepSource& ema_step) const;
  void move_weights(size_t segment, void* weights) const;

 private:
  struct Batch {
    OptimSegment sample;  // for its dtype, rule and format
    std::vector<int32_t> segments;
    TableBuilder::Offsets offsets;
    int64_t first_block;  // among those of all batches
  };

  void prepare_all(void* stream, const Gradients& gradients,
                   const std::vector<GroupOptions>& groups, const StepRecord* record) const;

  std::shared_ptr<Workspace> workspace_;
  std::vector<Batch> batches_;
  std::vector<int32_t> group_of_;     // the parameter group of each segment
  std::vector<size_t> item_offsets_;  // of each segment in the table; 0 for an empty one
  int64_t blocks_ = 0;
  char* table_;
  const OptimSegment* segments_;  // this and the next two are on the device
  Coefficients* coefficients_;
  double* block_sums_;
};

}  // namespace torchfast::cuda
