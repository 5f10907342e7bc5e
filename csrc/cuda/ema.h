#pragma once

#include "cuda/table.h"
#include "math/schedule.h"

namespace torchfast::cuda {

// Unit u of an item covers the elements [u * width - shift, (u + 1) * width - shift) that exist.
struct EmaItem {
  EmaSegment segment;
  int32_t shift;
  bool aligned;  // every whole unit starts at a multiple of 16 bytes, in each of the tensors
};

// An EMA update whose table is on the device. It takes one launch for each pair of float dtypes. No
// method synchronizes.
class Ema {
 public:
  Ema(std::shared_ptr<Workspace> workspace, const std::vector<EmaSegment>& segments, int averages);

  // With `in_background`, a launch has only a few blocks: enough to saturate the bus to averages in
  // host memory, and few enough to leave the GPU to other streams.
  void update(const EmaStepSource& step, bool in_background = false) const;
  // Sets `progress->nonfinite` if the averages move at the next update and a source is not finite.
  void scan(EmaProgress* progress, const EmaClock& clock) const;
  void move_source(size_t segment, const void* source) const;

 private:
  struct Group {
    EmaSegment sample;  // for its dtypes
    TableBuilder::Offsets offsets;
  };
  // Where a segment's item is in the table, and the source address and alignment it was built for.
  struct Entry {
    size_t offset = 0;  // 0 for an empty segment, which has no item
    uintptr_t source;
    bool aligned;
  };

  std::shared_ptr<Workspace> workspace_;
  std::vector<Group> groups_;
  std::vector<Entry> entries_;
  int averages_;
  char* table_;
};

// Updates pairs with one average each. Their addresses are passed as kernel arguments, so nothing
// is allocated, uploaded or cached.
void update_lists(void* stream, const std::vector<EmaSegment>& pairs, const EmaStepSource& step);

void advance_ema(void* stream, EmaProgress* progress, const EmaClock& clock, const float* skip);

}  // namespace torchfast::cuda
