#pragma once

#include <vector>

#include "core/threads.h"
#include "math/ema.h"

namespace torchfast::cpu {

// The order in which a tensor is read. The update is bound by memory, so this decides its speed.
struct Walk {
  int streams;  // parts of the tensor that are walked in turn
  uintptr_t prefetch_bytes;
  int64_t tile;  // several averages take this many elements in turn, while the source is cached
};

// An Intel core reaches more bandwidth with several streams. Zen 5 loses half of it that way.
constexpr Walk kInterleaved{4, 1024, 1 << 15}, kStraight{1, 4096, 256};
Walk best_walk();

class Ema {
 public:
  Ema(std::vector<EmaSegment> segments, int averages, Walk walk = best_walk());

  void update(const EmaStep& step) const;
  void update_from(const EmaStep* step) const { update(*step); }
  bool sources_are_finite() const;

 private:
  std::vector<EmaSegment> segments_;
  int averages_;
  Walk walk_;
  JointRange range_;
};

}  // namespace torchfast::cpu
