#include "core/isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace torchfast {

std::vector<std::string> available_isas() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2")) return {"sse2"};
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return {"sse2", "avx2"};
  return {"sse2", "avx2", "avx512"};
#elif defined(__aarch64__)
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
