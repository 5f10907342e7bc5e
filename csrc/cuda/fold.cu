#include "cuda/fold.h"
#include "cuda/runtime.h"

namespace torchfast::cuda {
namespace {

// The elements per unit: enough to amortise finding their channel and its scale.
constexpr int64_t kUnit = 8;

template <bool kCheck>
struct Pass {
  Grid<FoldJob> grid;
  FoldJob::Scratch* scratch;
  int64_t* least_fault;

  TF_DEVICE void operator()(int64_t block, int thread) const {
    grid.for_each_unit(block, thread, [&](int32_t position, int64_t unit) {
      const FoldJob& job = grid.items[position];
      const int64_t begin = unit * kUnit, end = lesser(begin + kUnit, job.size());
      if constexpr (kCheck) {
        const FoldFault fault = job.check(begin, end, scratch);
        if (fault != kNoFoldFault) atomic_min(least_fault, fault_code(position, fault));
      } else {
        job.apply(begin, end, scratch);
      }
    });
  }
};

}  // namespace

Fold::Fold(std::shared_ptr<Workspace> workspace, std::vector<FoldJob> jobs)
    : workspace_(std::move(workspace)) {
  const int64_t channels = number_channels(jobs.data(), jobs.size());
  TableBuilder table(kNoFaultCode);
  const auto offsets =
      table.add_grid(jobs, [](const FoldJob& job) { return divide_up(job.size(), kUnit); });
  char* base = workspace_->upload(table.bytes(), channels * sizeof(FoldJob::Scratch));
  grid_ = offsets.at<FoldJob>(base);
  scratch_ = reinterpret_cast<FoldJob::Scratch*>(base + table.bytes().size());
  fault_ = reinterpret_cast<int64_t*>(base);
}

int64_t Fold::check() {
  launch(workspace_->stream(), grid_.blocks, Pass<true>{grid_, scratch_, fault_});
  return workspace_->result();
}

void Fold::apply() const {
  launch(workspace_->stream(), grid_.blocks, Pass<false>{grid_, scratch_, fault_});
}

}  // namespace torchfast::cuda
