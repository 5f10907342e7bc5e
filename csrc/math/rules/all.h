// The update rules that the kernels are compiled for. Any other rule is left to torch.
#pragma once

#include "math/rules/adam.h"
#include "math/rules/lion.h"
#include "math/rules/muon.h"
#include "math/rules/sgd.h"

namespace torchfast {

template <class T>
struct TypeTag {
  using Type = T;
};

template <template <class> class... Rule>
struct RuleList {
  static constexpr int kCount = sizeof...(Rule);

  // Calls `f` with a TypeTag of the rule at this position of the list, for arithmetic in T.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class T, class F>
  static TF_INLINE void with(int position, F&& f) {
    int each = 0;
    ((each++ == position ? f(TypeTag<Rule<T>>{}) : void()), ...);
  }
};

using Rules = RuleList<Adam, Sgd, MomentumSgd, Lion, Muon, MuonUpdate>;

}  // namespace torchfast
