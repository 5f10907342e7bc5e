#pragma once

#include <vector>

#include "core/threads.h"
#include "math/ema.h"

namespace torchfast::cpu {

class Ema {
 public:
  Ema(std::vector<EmaSegment> segments, int averages);

  void update(const EmaStep& step) const;
  void update_from(const EmaStep* step) const { update(*step); }
  bool sources_are_finite() const;

 private:
  std::vector<EmaSegment> segments_;
  int averages_;
  JointRange range_;
};

}  // namespace torchfast::cpu
