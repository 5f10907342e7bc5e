#include "cpu/ema.h"

#include <atomic>

#include "core/isa.h"

namespace torchfast::cpu {
namespace {

constexpr int64_t kGrain = 1 << 15;

// The update is bound by memory. A core gets more of the bandwidth with several streams in
// flight, so it walks kStreams parts of a tensor in turn.
constexpr int kStreams = 4;
constexpr int64_t kBlock = 64;
constexpr uintptr_t kPrefetchBytes = 1024;

// Software prefetch gains on Intel's cores, and loses a few percent on AMD's.
#ifdef __x86_64__
const bool kPrefetch = (__builtin_cpu_init(), !__builtin_cpu_is("amd"));
#else
constexpr bool kPrefetch = true;
#endif

template <class T>
TF_INLINE void prefetch_block(const T* block) {
  if (!kPrefetch) return;
  for (uintptr_t line = 0; line < kBlock * sizeof(T); line += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(block) + kPrefetchBytes + line));
  }
}

template <class A, class S>
TF_INLINE void blend_range(const Blend<A, S> blend, A* average, const S* source, int64_t begin,
                           int64_t end) {
  const int64_t part = (end - begin) / (kStreams * kBlock) * kBlock;
  for (int64_t offset = begin; offset < begin + part; offset += kBlock) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const int64_t i = offset + stream * part;
      prefetch_block(source + i);
      prefetch_block(average + i);
      blend(average + i, source + i, i, kBlock);
    }
  }
  const int64_t rest = begin + kStreams * part;
  blend(average + rest, source + rest, rest, end - rest);
}

// Several averages take a tile in turn, while its part of the source stays in the cache.
constexpr int64_t kTile = 1 << 15;

template <class A, class S>
void update_range(const EmaSegment& segment, const EmaStep& step, int averages, int64_t begin,
                  int64_t end) {
  const int64_t tile = averages == 1 ? end - begin : kTile;
  vectorised([&] {
    for (int64_t i = begin; i < end; i += tile) {
      for (int k = 0; k < averages; ++k) {
        blend_range(Blend<A, S>(segment, step, k), static_cast<A*>(segment.averages[k]),
                    static_cast<const S*>(segment.source), i, std::min(i + tile, end));
      }
    }
  });
}

}  // namespace

Ema::Ema(std::vector<EmaSegment> segments, int averages)
    : segments_(std::move(segments)), averages_(averages) {
  for (const EmaSegment& segment : segments_) range_.append(segment.size);
}

void Ema::update(const EmaStep& step) const {
  range_.parallel_for(kGrain, [&](size_t item, int64_t begin, int64_t end) {
    with_segment_types(segments_[item], [&](auto a, auto s) {
      update_range<decltype(a), decltype(s)>(segments_[item], step, averages_, begin, end);
    });
  });
}

bool Ema::sources_are_finite() const {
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
  return finite;
}

}  // namespace torchfast::cpu
