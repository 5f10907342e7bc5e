// Run-time choice of the instruction set. The build targets the baseline; `vectorised` compiles
// its argument once more for each wider set, and calls the one in use.
#pragma once

#include <string>
#include <vector>

#include "core/compiler.h"

namespace torchfast {

enum class Isa { kBaseline, kAvx2, kAvx512 };

Isa current_isa();
std::string isa_name();

// The names of the sets that this CPU has, narrowest first. The widest is used by default.
std::vector<std::string> available_isas();
void set_isa(const std::string& name);

namespace detail {

template <class F>
TF_KERNEL auto on_baseline(F f) {
  return f();
}

#ifdef TF_KERNEL_FOR
template <class F>
TF_KERNEL_FOR("avx2")
auto on_avx2(F f) {
  return f();
}

template <class F>
TF_KERNEL_FOR("avx512f,avx512bw,avx512dq,avx512vl")
auto on_avx512(F f) {
  return f();
}
#endif

}  // namespace detail

template <class F>
auto vectorised(F f) {
#ifdef TF_KERNEL_FOR
  const Isa isa = current_isa();
  if (isa == Isa::kAvx512) return detail::on_avx512(f);
  if (isa == Isa::kAvx2) return detail::on_avx2(f);
#endif
  return detail::on_baseline(f);
}

}  // namespace torchfast
