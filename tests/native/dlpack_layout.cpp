// Compiles only if csrc/core/dlpack.h agrees with the header that torch ships.
#include <ATen/dlpack.h>

#include <cstddef>

#include "core/dlpack.h"

namespace ours = torchfast::dlpack;

#define SAME_FIELD(Ours, mine, Theirs, theirs)                      \
  static_assert(offsetof(Ours, mine) == offsetof(Theirs, theirs) && \
                sizeof(Ours{}.mine) == sizeof(Theirs{}.theirs))

static_assert(sizeof(ours::Tensor) == sizeof(DLTensor));
SAME_FIELD(ours::Tensor, data, DLTensor, data);
SAME_FIELD(ours::Tensor, device_type, DLTensor, device.device_type);
SAME_FIELD(ours::Tensor, device_id, DLTensor, device.device_id);
SAME_FIELD(ours::Tensor, ndim, DLTensor, ndim);
SAME_FIELD(ours::Tensor, code, DLTensor, dtype.code);
SAME_FIELD(ours::Tensor, bits, DLTensor, dtype.bits);
SAME_FIELD(ours::Tensor, lanes, DLTensor, dtype.lanes);
SAME_FIELD(ours::Tensor, shape, DLTensor, shape);
SAME_FIELD(ours::Tensor, strides, DLTensor, strides);
SAME_FIELD(ours::Tensor, byte_offset, DLTensor, byte_offset);
SAME_FIELD(ours::ExchangeApi, major, DLPackExchangeAPI, header.version.major);
SAME_FIELD(ours::ExchangeApi, previous, DLPackExchangeAPI, header.prev_api);
SAME_FIELD(ours::ExchangeApi, borrow_tensor, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
SAME_FIELD(ours::ExchangeApi, current_stream, DLPackExchangeAPI, current_work_stream);

static_assert(ours::kMajorVersion == DLPACK_MAJOR_VERSION);
static_assert(ours::kCpu == kDLCPU && ours::kCuda == kDLCUDA && ours::kPinnedCpu == kDLCUDAHost);
static_assert(ours::kInt == kDLInt && ours::kFloat == kDLFloat && ours::kBfloat == kDLBfloat);
