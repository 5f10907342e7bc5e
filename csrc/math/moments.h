// How a rule's moments are stored between steps. The twin is ops/optim/moments.py.
//
// A format keeps `kArrays` arrays of `Stored`, each laid out as the weights are. It turns element i
// of those into the wide values that a rule works on, and back.
#pragma once

#include "math/rules/rule.h"

namespace torchfast {

// One array for each moment, in the type of the arithmetic, so that nothing is rounded.
template <class Wide, int kMoments>
struct WideMoments {
  using Stored = Wide;
  static constexpr int kArrays = kMoments;

  static TF_INLINE void load(const Stored* first, const Stored* second, int64_t i, Wide* moments) {
    if constexpr (kArrays >= 1) moments[0] = first[i];
    if constexpr (kArrays >= 2) moments[1] = second[i];
  }

  static TF_INLINE void store(Stored* first, Stored* second, int64_t i, const Wide* moments) {
    if constexpr (kArrays >= 1) first[i] = moments[0];
    if constexpr (kArrays >= 2) second[i] = moments[1];
  }
};

}  // namespace torchfast
