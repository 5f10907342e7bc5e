#include "cpu/fold.h"

#include <mutex>

#include "core/isa.h"

namespace torchfast::cpu {

constexpr int64_t kGrain = 1 << 15;

Fold::Fold(std::vector<FoldJob> jobs) : jobs_(std::move(jobs)) {
  for (const FoldJob& job : jobs_) range_.append(job.size());
  scratch_.resize(number_channels(jobs_.data(), jobs_.size()));
}

int64_t Fold::check() {
  std::mutex mutex;
  int64_t code = kNoFaultCode;
  range_.parallel_for(kGrain, [&](size_t item, int64_t begin, int64_t end) {
    const FoldFault fault =
        vectorised([&] { return jobs_[item].check(begin, end, scratch_.data()); });
    if (fault == kNoFoldFault) return;
    const std::lock_guard lock(mutex);
    code = std::min(code, fault_code(item, fault));
  });
  return code;
}

void Fold::apply() const {
  range_.parallel_for(kGrain, [&](size_t item, int64_t begin, int64_t end) {
    vectorised([&] { jobs_[item].apply(begin, end, scratch_.data()); });
  });
}

}  // namespace torchfast::cpu
