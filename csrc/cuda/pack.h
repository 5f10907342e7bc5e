// Consecutive elements in registers, read and written up to 16 bytes at a time.
#pragma once

#include "cuda/runtime.h"

namespace torchfast::cuda {

// The addresses given to `load` and `store` must be aligned to the pack's size, up to 16 bytes.
template <class T, int kCount>
struct Pack {
  static constexpr int kBytes = kCount * sizeof(T);
  static constexpr int kChunkBytes = kBytes < 16 ? kBytes : 16, kChunks = kBytes / kChunkBytes;
  using Word = std::conditional_t < kChunkBytes<4, uint16_t, uint32_t>;
  struct alignas(kChunkBytes) Chunk {
    Word words[kChunkBytes / sizeof(Word)];
  } TF_MAY_ALIAS;

  T values[kCount];

  TF_DEVICE void load(const T* from) {
    TF_UNROLL for (int i = 0; i < kChunks; ++i) {
      const Chunk* address = reinterpret_cast<const Chunk*>(from) + i;
      T* own = values + i * (kCount / kChunks);
      if constexpr (kChunkBytes == 16) {
        load_16_bytes(own, address);
      } else {
        const Chunk chunk = *address;
        memcpy(own, &chunk, kChunkBytes);
      }
    }
  }

  TF_DEVICE void load_unaligned(const T* from) {
    TF_UNROLL for (int i = 0; i < kCount; ++i) values[i] = from[i];
  }

  TF_DEVICE void store(T* to) const {
    TF_UNROLL for (int i = 0; i < kChunks; ++i) {
      Chunk* address = reinterpret_cast<Chunk*>(to) + i;
      const T* own = values + i * (kCount / kChunks);
      if constexpr (kChunkBytes == 16) {
        store_16_bytes(address, own);
      } else {
        Chunk chunk;
        memcpy(&chunk, own, kChunkBytes);
        *address = chunk;
      }
    }
  }
};

}  // namespace torchfast::cuda
