#pragma once

#include <vector>

#include "core/threads.h"
#include "math/fold.h"

namespace torchfast::cpu {

class Fold {
 public:
  explicit Fold(std::vector<FoldJob> jobs);

  // Returns the least fault_code, or kNoFaultCode. It must precede `apply`.
  int64_t check();
  void apply() const;

 private:
  std::vector<FoldJob> jobs_;
  std::vector<FoldJob::Scratch> scratch_;
  JointRange range_;
};

}  // namespace torchfast::cpu
