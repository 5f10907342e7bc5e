// Stands in for csrc/math/approximate.h, with errors as large as a GPU's may be. So the tests and
// the self-check show that they do not depend on the last bits.
#pragma once

#include "math/exact.h"

namespace torchfast {

template <bool kFlushes>
struct ApproximateMath {
  static float root(float x) { return disturbed(std::sqrt(flushed(x))); }
  static float quotient(float x, float y) { return disturbed(x / flushed(y)); }
  static float multiply_add(float x, float y, float addend) { return std::fma(x, y, addend); }

 private:
  static float flushed(float x) { return kFlushes && std::fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

  static float disturbed(float x) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return std::isnormal(x) ? bit_cast<float>(bits & 4 ? bits + 2 : bits - 2) : x;
  }
};

}  // namespace torchfast
