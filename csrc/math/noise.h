// The noise of stochastic rounding. It is a function of the step, the tensor and the element's
// index, so there is no generator to save. The reference implementation is ops/rounding.py.
#pragma once

#include "core/dtype.h"

namespace torchfast {

// Chris Wellons's "lowbias32" integer hash (public domain).
TF_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Selects the noise of one step and one tensor. Each array that is rounded has its own `stream`.
TF_INLINE uint32_t noise_key(uint32_t count, uint32_t salt, int stream) {
  return mix(mix(mix(count) + salt) + stream);
}

// The noise of consecutive elements, at one addition each. Its highest bits count most.
struct LinearNoise {
  uint32_t first, increment;

  TF_INLINE uint32_t operator[](int32_t i) const { return first + uint32_t(i) * increment; }
};

constexpr int kNoiseGroup = 64;

// The noise of the weights, from element `index` to the end of its group of kNoiseGroup.
//
// With a random start and a random increment, any two elements of a group are independent (Carter
// and Wegman, 1979). So a sum of rounding errors has the variance that a hash for each would give.
TF_INLINE LinearNoise weight_noise(uint32_t key, uint32_t index) {
  const uint32_t start = mix(key + index / kNoiseGroup), increment = mix(start);
  return {start + index % kNoiseGroup * increment, increment};
}

// Returns the noise of a moment's first element in step number `step`.
//
// A moment is an average over steps, and independent noise would make it a random walk. This is the
// van der Corput sequence instead: each aligned run of 2^k steps has one value in each of 2^k equal
// parts of the range, so roundings up and down balance. The order within each run is shuffled, by
// flipping each bit of `step` according to a hash of the higher ones. A sequence with a fixed order
// would give every n-th step, for some n, nearly the same noise.
TF_INLINE uint32_t moment_phase(uint32_t step, uint32_t key) {
  uint32_t phase = 0;
  for (uint32_t bit = 0; bit < 32; ++bit) {
    const uint32_t rest = step >> bit;
    phase |= ((rest ^ mix((rest >> 1 << 5 | bit) + key)) & 1) << (31 - bit);
  }
  return phase;
}

// The noise of a moment, from element `index` on. Each element has the phase, shifted by a
// constant.
TF_INLINE LinearNoise moment_noise(uint32_t phase, uint32_t index) {
  constexpr uint32_t kPerElement = 0x6a09e667u;  // 2^32 times the fraction of sqrt(2)
  return {phase + index * kPerElement, kPerElement};
}

}  // namespace torchfast
