#include "cpu/optim.h"

#include <numeric>

#include "cpu/optim_tiles.h"

namespace torchfast::cpu {
namespace {

constexpr int64_t kGrain = 1 << 15;

// Squares are added within fixed chunks and lanes, so that neither the number of threads nor the
// instruction set changes the sum.
constexpr int64_t kChunk = 2048;
constexpr int kLanes = 16;

template <class P>
TF_INLINE double sum_of_squares(const P* values, int64_t count) {
  double lanes[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    prefetch(uintptr_t(values + i) + 4 * kPrefetchBytes);
    TF_KEEP_LOOP
    for (int lane = 0; lane < kLanes; ++lane) {
      const double value = upcast(values[i + lane]);
      lanes[lane] += value * value;
    }
  }
  for (; i < count; ++i) sum += double(upcast(values[i])) * upcast(values[i]);
  for (int lane = 0; count >= kLanes && lane < kLanes; ++lane) sum += lanes[lane];
  return sum;
}

// The square of a bfloat16 leaves 8 bits of a float32 free for the sum, which is twice as fast as
// in float64. A sum near the ends of float32's range, and a part of a chunk, are left to float64.
template <class P>
TF_INLINE double sum_of_chunk(const P* values, int64_t count) {
  if constexpr (std::is_same_v<P, BFloat16>) {
    if (count == kChunk) {
      float even[kLanes] = {}, odd[kLanes] = {};
      for (int first = 0; first < kChunk / 2; first += kLanes) {
        prefetch(uintptr_t(values + 2 * first) + 4 * kPrefetchBytes);
        TF_KEEP_LOOP
        for (int lane = 0; lane < kLanes; ++lane) {
          const auto pair = Neighbours<P>::at(values, first + lane);
          even[lane] += upcast(pair.even) * upcast(pair.even);
          odd[lane] += upcast(pair.odd) * upcast(pair.odd);
        }
      }
      double sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += double(even[lane]) + odd[lane];
      if (sum > 1e-30 && is_finite(sum)) return sum;
    }
  }
  return sum_of_squares(values, count);
}

void blend_range(const OptimSegment& segment, const FusedAverages& averages, const EmaStep& step,
                 int64_t begin, int64_t end) {
  with_float_type(segment.dtype, [&](auto p) {
    with_average_type(averages.segment.average_type, [&](auto a) {
      using P = decltype(p);
      using A = decltype(a);
      const P* weights = static_cast<const P*>(segment.weights) + begin;
      vectorised([&] {
        for (int k = 0; k < averages.count; ++k) {
          A* average = static_cast<A*>(averages.segment.averages[k]) + begin;
          Blend<A, P>(averages.segment, step, k)(average, weights, begin, end - begin);
        }
      });
    });
  });
}

template <class Step>
void step_range(const Step& step, const OptimSegment& segment, const void* gradients,
                const FusedAverages& averages, const EmaStep& ema_step, int64_t begin,
                int64_t end) {
  using Stored = typename Step::Stored;
  // One float32 average is updated after each tile. Any others are updated after each chunk, while
  // its weights are still in the cache.
  const bool by_tiles = averages.count == 1 && averages.segment.average_type == DType::kFloat32;
  const StepArrays<Step> arrays{
      static_cast<typename Step::Weight*>(segment.weights),
      static_cast<const typename Step::Gradient*>(gradients),
      {static_cast<Stored*>(segment.moments[0]), static_cast<Stored*>(segment.moments[1])},
      by_tiles ? static_cast<float*>(averages.segment.averages[0]) : nullptr};
  const Blend<float, typename Step::Weight> blend(averages.segment, ema_step, 0);
  for (int64_t i = begin, stop; i < end; i = stop) {
    stop = averages.count > 0 && !by_tiles ? std::min(i + kChunk, end) : end;
    step_tiles(step, arrays, blend, i, stop);
    const int64_t blended = by_tiles ? stop / kTile<Step> * kTile<Step> : i;
    if (averages.count > 0 && blended < stop)
      blend_range(segment, averages, ema_step, blended, stop);
  }
}

}  // namespace

Optim::Optim(std::vector<OptimSegment> segments)
    : segments_(std::move(segments)), coefficients_(segments_.size()) {
  int64_t chunks = 0;
  for (const OptimSegment& segment : segments_) {
    const int64_t own = (segment.size + kChunk - 1) / kChunk;
    noise_groups_.append((segment.size + kNoiseGroup - 1) / kNoiseGroup);
    chunks_.append(own);
    first_chunk_.push_back(chunks);
    chunks += own;
  }
  chunk_sums_.resize(chunks);
}

double Optim::sum_squares(const Gradients& gradients) {
  const int64_t grain =
      noise_groups_.size() > kGrain / kNoiseGroup ? kGrain / kChunk : chunks_.size();
  chunks_.parallel_for(grain, [&](size_t item, int64_t begin, int64_t end) {
    double* sums = chunk_sums_.data() + first_chunk_[item];
    if (gradients[item] == nullptr) return std::fill(sums + begin, sums + end, 0);
    const int64_t size = segments_[item].size;
    with_float_type(segments_[item].gradient_dtype, [&](auto p) {
      const auto* values = static_cast<const decltype(p)*>(gradients[item]);
      vectorised([&] {
        for (int64_t i = begin; i < end; ++i) {
          sums[i] = sum_of_chunk(values + i * kChunk, std::min(kChunk, size - i * kChunk));
        }
      });
    });
  });
  return std::accumulate(chunk_sums_.begin(), chunk_sums_.end(), 0.0);
}

void Optim::decide(const Gradients& gradients, const StepOptions& options, StepRecord* record) {
  *record = options.decide(options.has_norm ? sum_squares(gradients) : 0);
}

void Optim::write_squares(double* sums) const {
  for (size_t i = 0; i < segments_.size(); ++i) {
    const double* first = chunk_sums_.data() + first_chunk_[i];
    sums[i] = std::accumulate(first, first + (segments_[i].size + kChunk - 1) / kChunk, 0.0);
  }
}

void Optim::step(const Gradients& gradients, const std::vector<GroupOptions>& groups,
                 const StepRecord* record, const OptimAverages* all_averages,
                 const EmaStepSource& ema_source) {
  for (size_t i = 0; i < segments_.size(); ++i) {
    prepare(segments_[i], groups[segments_[i].group], record, gradients[i], coefficients_[i]);
  }
  const EmaStep ema_step = ema_source.get();
  const FusedAverages none{};
  noise_groups_.parallel_for(kGrain / kNoiseGroup, [&](size_t item, int64_t first, int64_t last) {
    const OptimSegment& segment = segments_[item];
    const int64_t begin = first * kNoiseGroup, end = std::min(last * kNoiseGroup, segment.size);
    const FusedAverages& averages =
        all_averages != nullptr && ema_step.active ? all_averages->entries[item] : none;
    if (coefficients_[item].is_stepped) {
      with_element_step(segment, [&](auto tag) {
        const typename decltype(tag)::Type step(coefficients_[item]);
        step_range(step, segment, gradients[item], averages, ema_step, begin, end);
      });
    } else if (averages.count > 0) {
      blend_range(segment, averages, ema_step, begin, end);
    }
  });
}

}  // namespace torchfast::cpu
