#include "cpu/optim.h"

#include <numeric>

#include "core/isa.h"

namespace torchfast::cpu {
namespace {

constexpr int64_t kGrain = 1 << 15;

// Squares are added within fixed chunks and lanes, so that neither the number of threads nor the
// instruction set changes the sum.
constexpr int64_t kChunk = 2048;
constexpr int kLanes = 16;

// The averages are updated right after each short tile of weights, so that all arrays stream
// through memory together. On Zen 3, that and the prefetch gain a tenth over tiles of 256 elements
// or more.
constexpr int64_t kTile = 32;
constexpr uintptr_t kPrefetchBytes = 512;

template <class T>
TF_INLINE void prefetch_tile(const T* tile) {
  for (uintptr_t line = 0; line < kTile * sizeof(T); line += 64) {
    prefetch(uintptr_t(tile) + kPrefetchBytes + line);
  }
}

template <class P>
TF_INLINE double sum_of_squares(const P* values, int64_t count) {
  double lanes[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    prefetch(uintptr_t(values + i) + 4 * kPrefetchBytes);
    TF_KEEP_LOOP
    for (int lane = 0; lane < kLanes; ++lane) {
      const double value = widen(values[i + lane]);
      lanes[lane] += value * value;
    }
  }
  for (; i < count; ++i) sum += double(widen(values[i])) * widen(values[i]);
  for (int lane = 0; count >= kLanes && lane < kLanes; ++lane) sum += lanes[lane];
  return sum;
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

// Steps the elements from `begin` to `end`. If there is an `average`, each tile is blended into it.
template <class Step, class P = typename Step::Weight>
void step_tiles(const Step step, const OptimSegment& segment,
                const typename Step::Gradient* gradients, float* average,
                const Blend<float, P> blend, int64_t begin, int64_t end) {
  using Stored = typename Step::Stored;
  P* weights = static_cast<P*>(segment.weights);
  Stored* first = static_cast<Stored*>(segment.moments[0]);
  Stored* second = static_cast<Stored*>(segment.moments[1]);
  vectorised([=] {
    const auto step_tile = [&](int64_t i, int64_t count) TF_INLINE_LAMBDA {
      step(weights + i, gradients + i, Step::kArrays >= 1 ? first + i : nullptr,
           Step::kArrays >= 2 ? second + i : nullptr, i, count);
      if (average == nullptr) return;
      prefetch_tile(average + i);
      blend(average + i, weights + i, i, count);
    };
    int64_t i = begin;
    for (; i + kTile <= end; i += kTile) {  // a constant length doubles the speed of these loops
      prefetch_tile(weights + i);
      prefetch_tile(gradients + i);
      if constexpr (Step::kArrays >= 1) prefetch_tile(first + i);
      if constexpr (Step::kArrays >= 2) prefetch_tile(second + i);
      step_tile(i, kTile);
    }
    step_tile(i, end - i);
  });
}

template <class Step, class P = typename Step::Weight>
void step_range(const Step step, const OptimSegment& segment, const void* gradients,
                const FusedAverages& averages, const EmaStep& ema_step, int64_t begin,
                int64_t end) {
  // Several averages, or one that is not float32, are updated after each chunk, while its weights
  // are still in the cache.
  const bool is_usual = averages.count == 1 && averages.segment.average_type == DType::kFloat32;
  const bool by_chunks = averages.count > 0 && !is_usual;
  float* usual = is_usual ? static_cast<float*>(averages.segment.averages[0]) : nullptr;
  const Blend<float, P> blend(averages.segment, ema_step, 0);
  for (int64_t i = begin, stop; i < end; i = stop) {
    stop = by_chunks ? std::min(i + kChunk, end) : end;
    step_tiles(step, segment, static_cast<const typename Step::Gradient*>(gradients), usual, blend,
               i, stop);
    if (by_chunks) blend_range(segment, averages, ema_step, i, stop);
  }
}

}  // namespace

Optim::Optim(std::vector<OptimSegment> segments)
    : segments_(std::move(segments)), coefficients_(segments_.size()) {
  int64_t chunks = 0;
  for (const OptimSegment& segment : segments_) {
    const int64_t own = (segment.size + kChunk - 1) / kChunk;
    elements_.append(segment.size);
    chunks_.append(own);
    first_chunk_.push_back(chunks);
    chunks += own;
  }
  chunk_sums_.resize(chunks);
}

double Optim::sum_squares(const Gradients& gradients) {
  const int64_t grain = elements_.size() > kGrain ? kGrain / kChunk : chunks_.size();
  chunks_.parallel_for(grain, [&](size_t item, int64_t begin, int64_t end) {
    double* sums = chunk_sums_.data() + first_chunk_[item];
    if (gradients[item] == nullptr) return std::fill(sums + begin, sums + end, 0);
    const int64_t size = segments_[item].size;
    with_float_type(segments_[item].gradient_dtype, [&](auto p) {
      const auto* values = static_cast<const decltype(p)*>(gradients[item]);
      vectorised([&] {
        for (int64_t i = begin; i < end; ++i) {
          sums[i] = sum_of_squares(values + i * kChunk, std::min(kChunk, size - i * kChunk));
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
  elements_.parallel_for(kGrain, [&](size_t item, int64_t begin, int64_t end) {
    const OptimSegment& segment = segments_[item];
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
