#pragma once

#include "math/batch_norm.h"

namespace torchfast::cpu {

// The sums depend on neither the number of threads nor the instruction set.
void batch_norm(NormCall call, const NormJob& job);

}  // namespace torchfast::cpu
