#include "cuda/ema_units.h"

namespace torchfast::cuda {
namespace {

// Integer tensors up to this size, such as BatchNorm's counters, join a launch of float tensors.
constexpr int64_t kFewBytes = 1024;

// The size of a launch that updates offloaded averages. On an H200, 16 blocks with 4 units per
// thread saturated the bus to host memory, and 4 blocks did not.
constexpr int64_t kBackgroundUnits = 16 * 4 * kThreads;

template <class Units>
struct Update {
  static constexpr int kMinBlocks = Units::kMinBlocks;

  Grid<EmaItem> grid;
  int averages;
  int64_t launched_blocks;
  EmaStepSource step_source;

  TF_DEVICE void operator()(int64_t block, int thread) const {
    const EmaStep& step = step_source.get();
    if (!step.active) return;
    for (; block < grid.blocks; block += launched_blocks) {
      // Nearly all blocks lie inside one tensor. They need no search for their item, and issue
      // their loads together.
      const int32_t first = grid.first_item[block];
      const EmaItem& only = grid.items[first];
      const int64_t start = block * Units::kPerBlock - grid.first_unit[first];
      if (Units::are_whole(only, start, Units::kPerBlock)) {
        Units::template update_whole<Units::kPerThread>(only, averages, step, start + thread);
        continue;
      }
      grid.for_each_unit(block, thread, [&](int32_t position, int64_t unit) {
        Units::update(grid.items[position], averages, step, unit);
      });
    }
  }
};

template <class Units>
struct Scan {
  using A = typename Units::Average;
  using S = typename Units::Source;
  static constexpr int kWidth = Units::kWidth;

  Grid<EmaItem> grid;
  EmaProgress* progress;
  EmaClock clock;

  TF_DEVICE void operator()(int64_t block, int thread) const {
    if (clock.every > 1 && !clock.moves_next(*progress)) return;
    const int32_t first = grid.first_item[block];
    const EmaItem& only = grid.items[first];
    const int64_t start = block * Units::kPerBlock - grid.first_unit[first];
    if (Units::are_whole(only, start, Units::kPerBlock) && all_finite(only, start + thread)) return;

    grid.for_each_unit(block, thread, [&](int32_t position, int64_t unit) {
      const EmaItem& item = grid.items[position];
      const int64_t begin = greater(unit * kWidth - item.shift, int64_t{0});
      const int64_t end = lesser((unit + 1) * kWidth - item.shift, item.segment.size);
      if (is_float(item.segment.source_type) && !source_is_finite<A, S>(item.segment, begin, end)) {
        progress->nonfinite = 1;  // every thread that writes here writes the same value
      }
    });
  }

  TF_DEVICE bool all_finite(const EmaItem& item, int64_t unit) const {
    const S* source = static_cast<const S*>(item.segment.source) + unit * kWidth - item.shift;
    Pack<S, kWidth> packs[Units::kPerThread];
    TF_UNROLL for (int n = 0; n < Units::kPerThread; ++n) {
      packs[n].load(source + n * kThreads * kWidth);
    }
    bool finite = true;
    TF_UNROLL for (int n = 0; n < Units::kPerThread; ++n) {
      TF_UNROLL for (int i = 0; i < kWidth; ++i) finite &= is_finite(packs[n].values[i]);
    }
    return finite;
  }
};

struct MoveSource {
  EmaItem* item;
  const void* source;
  bool aligned;

  TF_DEVICE void operator()(int64_t, int thread) const {
    if (thread != 0) return;
    item->segment.source = source;
    item->aligned = aligned;
  }
};

struct Advance {
  EmaProgress* progress;
  EmaClock clock;
  const float* skip;

  TF_DEVICE void operator()(int64_t, int thread) const {
    if (thread == 0) clock.advance(*progress, skip);
  }
};

// Calls `f` with the EmaUnits that suit the segment.
template <class F>
void with_units(const EmaSegment& segment, int averages, F f) {
  const DType f32 = DType::kFloat32;
  if (averages > 1 && segment.average_type == f32 && segment.source_type == f32) {
    return f(EmaUnits<float, float, true>{});
  }
  with_segment_types(segment, [&](auto a, auto s) { f(EmaUnits<decltype(a), decltype(s)>{}); });
}

// Returns the segments' positions for each launch. A launch has the dtypes of its first segment.
std::vector<std::vector<size_t>> group_into_launches(const std::vector<EmaSegment>& segments) {
  std::vector<std::vector<size_t>> launches;
  for (const auto& [types, positions] : group_by_types(segments)) {
    const bool may_join = !is_float(types.first) && !launches.empty();
    std::vector<size_t> own;
    for (const size_t i : positions) {
      (may_join && segments[i].size <= kFewBytes ? launches.front() : own).push_back(i);
    }
    if (!own.empty()) launches.push_back(std::move(own));
  }
  return launches;
}

}  // namespace

Ema::Ema(std::shared_ptr<Workspace> workspace, const std::vector<EmaSegment>& segments,
         int averages)
    : workspace_(std::move(workspace)), entries_(segments.size()), averages_(averages) {
  TableBuilder table(0);
  for (const std::vector<size_t>& positions : group_into_launches(segments)) {
    const EmaSegment& sample = segments[positions[0]];
    with_units(sample, averages, [&](auto units) {
      using Units = decltype(units);
      std::vector<EmaItem> items;
      for (const size_t i : positions) {
        const bool has_joined = segments[i].source_type != sample.source_type;
        items.push_back(has_joined ? EmaItem{segments[i], 0, false}
                                   : Units::item_of(segments[i], averages));
      }
      groups_.push_back({sample, table.add_grid(items, Units::count, Units::kPerThread)});
      for (size_t n = 0; n < items.size(); ++n) {
        entries_[positions[n]] = {groups_.back().offsets.items + n * sizeof(EmaItem),
                                  uintptr_t(items[n].segment.source), items[n].aligned};
      }
    });
  }
  table_ = workspace_->upload(table.bytes(), 0);
}

void Ema::update(const EmaStepSource& step, bool in_background) const {
  void* stream = workspace_->stream();
  for (const Group& group : groups_) {
    const auto grid = group.offsets.at<EmaItem>(table_);
    const int64_t blocks =
        in_background ? lesser(grid.blocks, kBackgroundUnits / grid.units_per_block) : grid.blocks;
    with_units(group.sample, averages_, [&](auto units) {
      launch(stream, blocks, Update<decltype(units)>{grid, averages_, blocks, step});
    });
  }
}

void Ema::scan(EmaProgress* progress, const EmaClock& clock) const {
  void* stream = workspace_->stream();
  for (const Group& group : groups_) {
    const auto grid = group.offsets.at<EmaItem>(table_);
    with_units(group.sample, averages_, [&](auto units) {
      using Units = decltype(units);
      if constexpr (!std::is_same_v<typename Units::Source, uint8_t>) {
        launch(stream, grid.blocks, Scan<Units>{grid, progress, clock});
      }
    });
  }
}

// A kernel writes the address, because a copy from the host would synchronize.
void Ema::move_source(size_t segment, const void* source) const {
  const Entry& entry = entries_.at(segment);
  if (entry.offset == 0) return;
  const bool aligned = entry.aligned && (uintptr_t(source) - entry.source) % 16 == 0;
  auto* item = reinterpret_cast<EmaItem*>(table_ + entry.offset);
  launch(workspace_->stream(), 1, MoveSource{item, source, aligned});
}

void advance_ema(void* stream, EmaProgress* progress, const EmaClock& clock, const float* skip) {
  launch(stream, 1, Advance{progress, clock, skip});
}

}  // namespace torchfast::cuda
