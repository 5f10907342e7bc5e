#pragma once

#include "math/batch_norm.h"

namespace torchfast::cuda {

size_t batch_norm_scratch_bytes(NormCall call, const NormJob& job);

// Forward and backward are three launches each: sums in parts, their totals, and the elementwise
// pass. No atomics are used, so the sums are added in a fixed order.
void batch_norm(void* stream, NormCall call, const NormJob& job, void* scratch);

}  // namespace torchfast::cuda
