#pragma once

#include "cuda/table.h"
#include "math/fold.h"

namespace torchfast::cuda {

// One launch to check all jobs, and one to apply them.
class Fold {
 public:
  Fold(std::shared_ptr<Workspace> workspace, std::vector<FoldJob> jobs);

  // Returns the least fault_code, or kNoFaultCode. It must precede `apply`.
  int64_t check();
  void apply() const;

 private:
  std::shared_ptr<Workspace> workspace_;
  Grid<FoldJob> grid_;
  FoldJob::Scratch* scratch_;
  int64_t* fault_;
};

}  // namespace torchfast::cuda
