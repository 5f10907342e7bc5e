#include "core/threads.h"

#include <atomic>
#include <stdexcept>

namespace torchfast {
namespace {

std::atomic<ParallelFor> torch_parallel_for{nullptr};

}  // namespace

void set_parallel_for(ParallelFor function) { torch_parallel_for = function; }

void parallel_for(int64_t size, int64_t grain, Chunk chunk, void* context) {
  if (size == 0) return;
  const ParallelFor function = torch_parallel_for;
  if (function == nullptr || size <= grain) return chunk(0, size, context);
  if (function(0, size, grain, chunk, context) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
}

}  // namespace torchfast
