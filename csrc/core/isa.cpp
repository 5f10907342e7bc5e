#include "core/isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace torchfast {

std::vector<std::string> available_isas() {
#if defined(TF_KERNEL_FOR)
  if (!this_processor().has_avx2) return {"sse2"};
  if (!this_processor().has_avx512) return {"sse2", "avx2"};
  return {"sse2", "avx2", "avx512"};
#elif defined(__AVX2__)
  return {"avx2"};
#elif defined(TF_X86)
  return {"sse2"};
#elif defined(TF_ARM)
  return {"neon"};
#else
  return {"portable"};
#endif
}

namespace {

std::atomic<Isa> isa_in_use{Isa(available_isas().size() - 1)};

}  // namespace

Isa current_isa() { return isa_in_use.load(std::memory_order_relaxed); }

std::string isa_name() { return available_isas()[size_t(current_isa())]; }

void set_isa(const std::string& name) {
  const auto names = available_isas();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("this CPU has no instruction set " + name);
  isa_in_use = Isa(found - names.begin());
}

}  // namespace torchfast
