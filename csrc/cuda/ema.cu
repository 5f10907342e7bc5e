#include <map>

#include "cuda/ema.h"
#include "cuda/runtime.h"

namespace torchfast::cuda {
namespace {

// The elements of a unit: 16 bytes of the narrower type, and so a multiple of 16 of the wider.
template <class A, class S>
constexpr int kWidth = 16 / (sizeof(A) < sizeof(S) ? sizeof(A) : sizeof(S));

// A whole unit, in registers.
template <class T, int kCount>
struct Pack {
  struct alignas(16) Chunk {
    uint32_t words[4];
  } __attribute__((may_alias));
  static constexpr int kChunks = kCount * sizeof(T) / 16;

  T values[kCount];

  TF_DEVICE void load(const T* from) {
    TF_UNROLL for (int i = 0; i < kChunks; ++i) {
      const Chunk chunk = reinterpret_cast<const Chunk*>(from)[i];
      memcpy(values + i * (kCount / kChunks), &chunk, 16);
    }
  }

  TF_DEVICE void store(T* to) const {
    TF_UNROLL for (int i = 0; i < kChunks; ++i) {
      Chunk chunk;
      memcpy(&chunk, values + i * (kCount / kChunks), 16);
      reinterpret_cast<Chunk*>(to)[i] = chunk;
    }
  }
};

template <class A, class S>
struct Update {
  static constexpr int kUnit = kWidth<A, S>;

  Grid<EmaItem> grid;
  int averages;
  EmaStep host_step;
  const EmaStep* device_step;  // used instead, if not null

  TF_DEVICE void operator()(int64_t block, int thread) const {
    const EmaStep& step = device_step != nullptr ? *device_step : host_step;

    // Nearly all blocks lie inside one tensor. They search nothing, and issue their loads together.
    const int32_t first = grid.first_item[block];
    const EmaItem& only = grid.items[first];
    const int64_t start = (block * kUnitsPerBlock - grid.first_unit[first]) * kUnit - only.shift;
    if (only.aligned && start >= 0 && start + kUnitsPerBlock * kUnit <= only.segment.size) {
      return whole_units<kUnitsPerThread>(only.segment, step, start + thread * kUnit);
    }

    grid.for_each_unit(block, thread, [&](int32_t position, int64_t unit) {
      const EmaItem& item = grid.items[position];
      const int64_t begin = unit * kUnit - item.shift, end = begin + kUnit;
      if (item.aligned && begin >= 0 && end <= item.segment.size) {
        whole_units<1>(item.segment, step, begin);
      } else {
        elements(item.segment, step, greater(begin, int64_t{0}), lesser(end, item.segment.size));
      }
    });
  }

  // Units that lie kThreads apart, so that the accesses of a warp are contiguous.
  template <int kUnits>
  TF_DEVICE void whole_units(const EmaSegment& segment, const EmaStep& step, int64_t begin) const {
    constexpr int64_t kApart = kThreads * kUnit;
    const S* source = static_cast<const S*>(segment.source) + begin;
    Pack<S, kUnit> sources[kUnits];
    TF_UNROLL for (int n = 0; n < kUnits; ++n) sources[n].load(source + n * kApart);
    for (int k = 0; k < averages; ++k) {
      const Blend<A, S> blend(segment, step, k);
      A* average = static_cast<A*>(segment.averages[k]) + begin;
      Pack<A, kUnit> packs[kUnits];
      TF_UNROLL for (int n = 0; n < kUnits; ++n) packs[n].load(average + n * kApart);
      TF_UNROLL for (int n = 0; n < kUnits; ++n) {
        blend(packs[n].values, sources[n].values, begin + n * kApart, kUnit);
        packs[n].store(average + n * kApart);
      }
    }
  }

  TF_DEVICE void elements(const EmaSegment& segment, const EmaStep& step, int64_t begin,
                          int64_t end) const {
    for (int k = 0; k < averages; ++k) {
      Blend<A, S>(segment, step, k)(static_cast<A*>(segment.averages[k]) + begin,
                                    static_cast<const S*>(segment.source) + begin, begin,
                                    end - begin);
    }
  }
};

// Lowers `*result` to `mark` if a source is not finite.
template <class A, class S>
struct Scan {
  static constexpr int kUnit = kWidth<A, S>;

  Grid<EmaItem> grid;
  int64_t* result;
  int64_t mark;

  TF_DEVICE void operator()(int64_t block, int thread) const {
    grid.for_each_unit(block, thread, [&](int32_t position, int64_t unit) {
      const EmaItem& item = grid.items[position];
      const int64_t begin = greater(unit * kUnit - item.shift, int64_t{0});
      const int64_t end = lesser((unit + 1) * kUnit - item.shift, item.segment.size);
      if (!source_is_finite<A, S>(item.segment, begin, end)) atomic_min(result, mark);
    });
  }
};

// Looks for a length of the head after which all of the segment's tensors are aligned.
template <class A, class S>
EmaItem item_of(const EmaSegment& segment, int averages) {
  for (int head = 0; head < kWidth<A, S>; ++head) {
    uintptr_t bits = uintptr_t(segment.source) + head * sizeof(S);
    for (int k = 0; k < averages; ++k) bits |= uintptr_t(segment.averages[k]) + head * sizeof(A);
    if (bits % 16 == 0) return {segment, (kWidth<A, S> - head) % kWidth<A, S>, true};
  }
  return {segment, 0, false};
}

}  // namespace

Ema::Ema(std::shared_ptr<Workspace> workspace, const std::vector<EmaSegment>& segments,
         int averages)
    : workspace_(std::move(workspace)), averages_(averages) {
  std::map<std::pair<DType, DType>, std::vector<EmaSegment>> by_types;
  for (const EmaSegment& segment : segments) {
    if (segment.size > 0) by_types[{segment.average_type, segment.source_type}].push_back(segment);
  }
  TableBuilder table(0);
  for (const auto& entry : by_types) {
    const std::vector<EmaSegment>& alike = entry.second;
    with_segment_types(alike[0], [&](auto a, auto s) {
      using A = decltype(a);
      using S = decltype(s);
      std::vector<EmaItem> items;
      for (const EmaSegment& segment : alike) items.push_back(item_of<A, S>(segment, averages));
      const auto units = [](const EmaItem& item) {
        return divide_up(item.shift + item.segment.size, kWidth<A, S>);
      };
      groups_.push_back({alike[0], table.add_grid(items, units)});
    });
  }
  table_ = workspace_->upload(table.bytes(), 0);
}

void Ema::update(const EmaStep& step) const { launch_all(step, nullptr); }

void Ema::update_from(const EmaStep* step) const { launch_all({}, step); }

void Ema::launch_all(const EmaStep& step, const EmaStep* device_step) const {
  void* stream = workspace_->stream();
  for (const Group& group : groups_) {
    const auto grid = group.offsets.at<EmaItem>(table_);
    with_segment_types(group.sample, [&](auto a, auto s) {
      using Kernel = Update<decltype(a), decltype(s)>;
      launch(stream, grid.blocks(), Kernel{grid, averages_, step, device_step});
    });
  }
}

// Each scan has a lower mark than the last, so the result word never needs a reset.
bool Ema::sources_are_finite() {
  void* stream = workspace_->stream();
  const int64_t mark = -++scans_;
  for (const Group& group : groups_) {
    if (!is_float(group.sample.source_type)) continue;
    const auto grid = group.offsets.at<EmaItem>(table_);
    with_segment_types(group.sample, [&](auto a, auto s) {
      const Scan<decltype(a), decltype(s)> scan{grid, reinterpret_cast<int64_t*>(table_), mark};
      launch(stream, grid.blocks(), scan);
    });
  }
  return workspace_->result() != mark;
}

}  // namespace torchfast::cuda
