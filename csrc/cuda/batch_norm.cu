// Each thread keeps the same channels, whose coefficients stay in its registers, and takes every
// `parts`-th unit of their elements. Neighbouring threads read neighbouring memory in both layouts.
#include "cuda/batch_norm.h"
#include "cuda/pack.h"

namespace torchfast::cuda {
namespace {

constexpr int64_t kThreadsForSums = 1 << 17;  // enough to fill an H100; bounds the scratch memory
constexpr int64_t kThreadsForElements = 1 << 20;
constexpr int64_t kLeastUnits = 8;  // per thread, to amortise reading its coefficients

struct Geometry {
  int width;  // of a unit: 16 bytes, or one element if the sizes or addresses do not allow that
  int64_t groups;  // of channels: one channel, or in channels-last one unit of a row
  int64_t parts;

  Geometry(const NormJob& job, int64_t threads) : width(16 / itemsize_of(job.dtype)) {
    const uintptr_t addresses = uintptr_t(job.x) | uintptr_t(job.gradient) | uintptr_t(job.out);
    const bool is_last = job.inner == 1;
    if (addresses % 16 != 0 || (is_last ? job.channels : job.inner) % width != 0) width = 1;
    groups = is_last ? job.channels / width : job.channels;
    const int64_t units = is_last ? job.outer : job.count() / width;
    parts = lesser(divide_up(threads, groups), divide_up(units, kLeastUnits));
  }
};

// The scratch memory has two terms for each channel, and then [channels][parts][2] sums.
template <class W>
TF_DEVICE W* sums_of(W* scratch, const NormJob& job, int64_t parts, int64_t channel) {
  return scratch + 2 * (job.channels + channel * parts);
}

template <NormPass kPass, class T, int kWidth>
struct Walk {
  using W = decltype(upcast(T{}));

  NormJob job;
  Geometry geometry;
  W* scratch;

  TF_DEVICE void operator()(int64_t block, int thread) const {
    const int64_t index = block * kThreads + thread, parts = geometry.parts;
    if (index >= geometry.groups * parts) return;
    const bool is_last = job.inner == 1;
    const int64_t part = is_last ? index / geometry.groups : index % parts;
    const int64_t channel = is_last ? index % geometry.groups * kWidth : index / parts;

    NormChannel<W> lanes[kWidth];
    const W* terms = job.uses_batch_statistics ? scratch : nullptr;
    TF_UNROLL for (int k = 0; k < kWidth; ++k) {
      lanes[k] = k == 0 || is_last ? job.begin<kPass>(channel + k, terms) : lanes[0];
    }
    if constexpr (kPass == NormPass::kStatistics) {
      walk(Piecewise<W>{}, lanes, channel, part);
    } else {
      job.activation.with<W>([&](auto activation) { walk(activation, lanes, channel, part); });
    }

    if constexpr (kSums<kPass>) {
      TF_UNROLL for (int k = kWidth - 1; k >= 0; --k) {
        if (k > 0 && !is_last) {
          lanes[0].first += lanes[k].first, lanes[0].second += lanes[k].second;
        } else {
          W* sums = sums_of(scratch, job, parts, channel + k) + 2 * part;
          sums[0] = lanes[k].first, sums[1] = lanes[k].second;
        }
      }
    }
  }

  template <class Act>
  TF_DEVICE void walk(const Act& activation, NormChannel<W> (&lanes)[kWidth], int64_t channel,
                      int64_t part) const {
    const int64_t per_plane = divide_up(job.inner, kWidth);
    const int64_t plane_step = geometry.parts / per_plane, unit_step = geometry.parts % per_plane;
    TF_NO_UNROLL for (int64_t plane = part / per_plane, unit = part % per_plane;
                      plane < job.outer;) {
      const int64_t offset = (plane * job.channels + channel) * job.inner + unit * kWidth;
      Pack<T, kWidth> x, gradient{};
      x.load(static_cast<const T*>(job.x) + offset);
      if constexpr (kReadsGradient<kPass>)
        gradient.load(static_cast<const T*>(job.gradient) + offset);
      TF_UNROLL for (int k = 0; k < kWidth; ++k) {
        const W value = upcast(x.values[k]), power = activation.power(lanes[k].normalised(value));
        x.values[k] = downcast<T>(
            normalise<kPass>(activation, lanes[k], value, upcast(gradient.values[k]), power));
      }
      if constexpr (!kSums<kPass>) x.store(static_cast<T*>(job.out) + offset);
      plane += plane_step, unit += unit_step;
      if (unit >= per_plane) ++plane, unit -= per_plane;
    }
  }
};

// One block adds the parts of one channel.
template <class W>
struct Finish {
  NormJob job;
  bool is_backward;
  int64_t parts;
  W* scratch;

  TF_DEVICE double part_of(int64_t channel, int thread, int which) const {
    double sum = 0;
    for (int64_t i = thread; i < parts; i += kThreads)
      sum += sums_of(scratch, job, parts, channel)[2 * i + which];
    return sum;
  }

  TF_DEVICE void operator()(int64_t channel, int thread) const {
    const double first = block_sum(thread, [&](int each) { return part_of(channel, each, 0); });
    const double second = block_sum(thread, [&](int each) { return part_of(channel, each, 1); });
    if (thread != 0) return;
    is_backward ? job.finish_backward(channel, first, second, scratch)
                : job.finish_forward<W>(channel, first, second);
  }
};

// Returns the number of parts.
template <NormPass kPass, class T, class W>
int64_t walk(void* stream, const NormJob& job, W* scratch) {
  const Geometry geometry(job, kSums<kPass> ? kThreadsForSums : kThreadsForElements);
  const int64_t blocks = divide_up(geometry.groups * geometry.parts, kThreads);
  if (geometry.width == 1) {
    launch(stream, blocks, Walk<kPass, T, 1>{job, geometry, scratch});
  } else {
    launch(stream, blocks, Walk<kPass, T, 16 / sizeof(T)>{job, geometry, scratch});
  }
  return geometry.parts;
}

bool has_sums(NormCall call, const NormJob& job) {
  if (call == NormCall::kBackward) return job.needs_gradient_sums();
  return call == NormCall::kForward && job.uses_batch_statistics;
}

}  // namespace

size_t batch_norm_scratch_bytes(NormCall call, const NormJob& job) {
  if (!has_sums(call, job)) return 0;
  return 2 * job.channels * (1 + Geometry(job, kThreadsForSums).parts) *
         greater(itemsize_of(job.dtype), 4);
}

void batch_norm(void* stream, NormCall call, const NormJob& job, void* memory) {
  with_float_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    using W = decltype(upcast(type));
    W* scratch = static_cast<W*>(memory);
    if (call == NormCall::kForward) {
      const int64_t parts =
          has_sums(call, job) ? walk<NormPass::kStatistics, T>(stream, job, scratch) : 0;
      launch(stream, job.channels, Finish<W>{job, false, parts, scratch});
    }
    if (call != NormCall::kBackward) return void(walk<NormPass::kApply, T>(stream, job, scratch));
    if (has_sums(call, job)) {
      const int64_t parts = walk<NormPass::kGradientSums, T>(stream, job, scratch);
      launch(stream, job.channels, Finish<W>{job, true, parts, scratch});
    }
    if (job.out != nullptr) walk<NormPass::kInputGradient, T>(stream, job, scratch);
  });
}

}  // namespace torchfast::cuda
