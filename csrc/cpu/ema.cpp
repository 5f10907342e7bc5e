#include "cpu/ema.h"

#include <atomic>

#include "core/isa.h"

namespace torchfast::cpu {
namespace {

constexpr int64_t kGrain = 1 << 15;

constexpr int64_t kBlock = 64;

template <class T>
TF_INLINE void prefetch_block(const T* block, uintptr_t ahead) {
  for (uintptr_t line = 0; line < kBlock * sizeof(T); line += 64) {
    prefetch(uintptr_t(block) + ahead + line);
  }
}

template <class A, class S>
TF_INLINE void blend_range(const Blend<A, S> blend, const Walk walk, A* average, const S* source,
                           int64_t begin, int64_t end) {
  const int64_t part = (end - begin) / (walk.streams * kBlock) * kBlock;
  for (int64_t offset = begin; offset < begin + part; offset += kBlock) {
    for (int stream = 0; stream < walk.streams; ++stream) {
      const int64_t i = offset + stream * part;
      prefetch_block(source + i, walk.prefetch_bytes);
      prefetch_block(average + i, walk.prefetch_bytes);
      blend(average + i, source + i, i, kBlock);
    }
  }
  const int64_t rest = begin + walk.streams * part;
  blend(average + rest, source + rest, rest, end - rest);
}

template <class A, class S>
void update_range(const EmaSegment& segment, const EmaStep& step, int averages, Walk walk,
                  int64_t begin, int64_t end) {
  const int64_t tile = averages == 1 ? end - begin : walk.tile;
  vectorised([&] {
    for (int64_t i = begin; i < end; i += tile) {
      for (int k = 0; k < averages; ++k) {
        blend_range(Blend<A, S>(segment, step, k), walk, static_cast<A*>(segment.averages[k]),
                    static_cast<const S*>(segment.source), i, std::min(i + tile, end));
      }
    }
  });
}

}  // namespace

Walk best_walk() { return this_processor().is_intel ? kInterleaved : kStraight; }

Ema::Ema(std::vector<EmaSegment> segments, int averages, Walk walk)
    : segments_(std::move(segments)), averages_(averages), walk_(walk) {
  for (const EmaSegment& segment : segments_) range_.append(segment.size);
}

void Ema::update(const EmaStepSource& source, bool) const {
  const EmaStep step = source.get();
  if (!step.active) return;
  range_.parallel_for(kGrain, [&](size_t item, int64_t begin, int64_t end) {
    with_segment_types(segments_[item], [&](auto a, auto s) {
      update_range<decltype(a), decltype(s)>(segments_[item], step, averages_, walk_, begin, end);
    });
  });
}

void Ema::scan(EmaProgress* progress, const EmaClock& clock) const {
  if (!clock.moves_next(*progress)) return;
  std::atomic<bool> finite{true};
  range_.parallel_for(kGrain, [&](size_t item, int64_t begin, int64_t end) {
    const EmaSegment& segment = segments_[item];
    with_segment_types(segment, [&](auto a, auto s) {
      const auto scan = [&] {
        return source_is_finite<decltype(a), decltype(s)>(segment, begin, end);
      };
      if (!vectorised(scan)) finite = false;
    });
  });
  if (!finite) progress->nonfinite = 1;
}

}  // namespace torchfast::cpu
