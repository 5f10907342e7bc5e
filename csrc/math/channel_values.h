#pragma once

#include "core/dtype.h"

namespace torchfast {

// One value per channel, in any float type.
struct ChannelValues {
  void* data;  // may be null
  int64_t stride;
  DType dtype;

  TF_INLINE double get(int64_t channel, double absent = 0) const {
    if (data == nullptr) return absent;
    return with_float_type(dtype, [&](auto type) -> double {
      return upcast(static_cast<const decltype(type)*>(data)[channel * stride]);
    });
  }

  TF_INLINE void set(int64_t channel, double value) const {
    if (data == nullptr) return;
    with_float_type(dtype, [&](auto type) {
      static_cast<decltype(type)*>(data)[channel * stride] = downcast<decltype(type)>(value);
    });
  }
};

}  // namespace torchfast
