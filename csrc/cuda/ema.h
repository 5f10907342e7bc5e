#pragma once

#include "cuda/table.h"
#include "math/ema.h"

namespace torchfast::cuda {

// Unit u of an item covers the elements [u * width - shift, (u + 1) * width - shift) that exist.
struct EmaItem {
  EmaSegment segment;
  int32_t shift;
  bool aligned;  // every whole unit starts at a multiple of 16 bytes, in each of the tensors
};

// One launch per pair of dtypes.
class Ema {
 public:
  Ema(std::shared_ptr<Workspace> workspace, const std::vector<EmaSegment>& segments, int averages);

  void update(const EmaStep& step) const;
  // Reads the step from device memory when it runs, as the replay of a graph must.
  void update_from(const EmaStep* step) const;
  bool sources_are_finite();

 private:
  struct Group {
    EmaSegment sample;  // for its dtypes
    TableBuilder::Offsets offsets;
  };

  void launch_all(const EmaStep& step, const EmaStep* device_step) const;

  std::shared_ptr<Workspace> workspace_;
  std::vector<Group> groups_;
  int averages_;
  char* table_;
  int64_t scans_ = 0;
};

}  // namespace torchfast::cuda
