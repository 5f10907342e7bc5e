// The arithmetic that gives the same bits on every device.
#pragma once

#include <cmath>

#include "core/dtype.h"

namespace torchfast {

struct ExactMath {
  template <class T>
  static TF_INLINE T root(T x) {
    return std::sqrt(x);
  }

  template <class T>
  static TF_INLINE T quotient(T x, T y) {
    return x / y;
  }

  template <class T>
  static TF_INLINE T multiply_add(T x, T y, T addend) {
    return x * y + addend;
  }
};

}  // namespace torchfast
