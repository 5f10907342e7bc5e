// The address, device, dtype and layout of a tensor. Shape and strides point into the tensor.
#pragma once

#include "core/dlpack.h"
#include "core/dtype.h"

namespace torchfast {

struct Place {
  int32_t type;  // a DLPack device type
  int32_t index;

  bool operator==(Place other) const { return type == other.type && index == other.index; }
};

struct View {
  char* data;
  Place place;
  DType dtype;
  int32_t format;  // tells apart the dtypes that are all kOther
  int32_t itemsize;
  int32_t ndim;
  const int64_t* shape;
  const int64_t* strides;

  explicit View(const dlpack::Tensor& t)
      : data(reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(t.data) + t.byte_offset)),
        place(t.device_type == dlpack::kCpu || t.device_type == dlpack::kPinnedCpu
                  ? Place{dlpack::kCpu, 0}
                  : Place{t.device_type, t.device_id}),
        dtype(dtype_of(t)),
        format(t.code << 16 | t.bits << 8 | t.lanes),
        itemsize(t.bits * t.lanes / 8),
        ndim(t.ndim),
        shape(t.shape),
        strides(t.strides) {}

  int64_t numel() const {
    int64_t n = 1;
    for (int d = 0; d < ndim; ++d) n *= shape[d];
    return n;
  }

  // Bytes from the first element to the end of the last.
  int64_t extent() const {
    int64_t last = 0;
    for (int d = 0; d < ndim; ++d) last += (shape[d] - 1) * strides[d];
    return numel() == 0 ? 0 : (last + 1) * itemsize;
  }

  // True if the elements fill their extent exactly once, in any order of the axes.
  bool is_dense() const {
    for (int64_t covered = 1, total = numel(); covered < total;) {
      int d = 0;
      while (d < ndim && (shape[d] == 1 || strides[d] != covered)) ++d;
      if (d == ndim) return false;
      covered *= shape[d];
    }
    return true;
  }

  // The stride of an axis of size 1 is arbitrary, and does not count.
  bool has_layout(int other_ndim, const int64_t* other_shape, const int64_t* other_strides) const {
    if (ndim != other_ndim) return false;
    for (int d = 0; d < ndim; ++d) {
      if (shape[d] != other_shape[d]) return false;
      if (shape[d] > 1 && strides[d] != other_strides[d]) return false;
    }
    return true;
  }

  bool has_layout_of(const View& other) const {
    return has_layout(other.ndim, other.shape, other.strides);
  }

 private:
  static DType dtype_of(const dlpack::Tensor& t) {
    if (t.lanes != 1) return DType::kOther;
    if (t.code == dlpack::kFloat && t.bits == 64) return DType::kFloat64;
    if (t.code == dlpack::kFloat && t.bits == 32) return DType::kFloat32;
    if (t.code == dlpack::kFloat && t.bits == 16) return DType::kFloat16;
    if (t.code == dlpack::kBfloat && t.bits == 16) return DType::kBFloat16;
    if (t.code == dlpack::kInt && t.bits == 64) return DType::kInt64;
    return DType::kOther;
  }
};

}  // namespace torchfast
