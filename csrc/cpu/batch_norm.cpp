// Both layouts are processed in *runs*: contiguous ranges in which each position always has the
// same channel. In channels-last a run is a few whole rows, and otherwise part of one channel's
// plane.
#include "cpu/batch_norm.h"

#include "core/isa.h"
#include "core/threads.h"

namespace torchfast::cpu {
namespace {

constexpr int64_t kRun = 512;           // a run's `Columns` stay in the L1 cache
constexpr int64_t kTaskSize = 1 << 16;  // elements
constexpr int64_t kMostTasks = 128;
constexpr int kRunsInFloat = 32;  // runs summed in float before adding to the double totals

// A task is a range of the outer axis: of all channels in channels-last, and else of one.
struct Tasks {
  int64_t groups, parts;

  explicit Tasks(const NormJob& job) : groups(job.inner == 1 ? 1 : job.channels) {
    const int64_t wanted = lesser(job.count() * job.channels / kTaskSize, kMostTasks);
    parts = std::clamp<int64_t>(wanted / groups, 1, job.outer);
  }
};

// Each field of NormChannel for each position of a run, and room for 16-bit operands as floats.
template <class W>
struct Columns {
  W *mean, *scale, *beta, *first, *second, *x, *gradient, *out, *power;

  explicit Columns(int64_t width) {
    thread_local std::vector<W> memory;
    const int64_t pitch = (width + 15) / 16 * 16 + 16;  // whole cache lines, in different sets
    memory.resize(greater<size_t>(memory.size(), 9 * pitch + 16));
    W* next = memory.data() + (-uintptr_t(memory.data()) & 63) / sizeof(W);
    for (W** array : {&mean, &scale, &beta, &first, &second, &x, &gradient, &out, &power}) {
      *array = next;
      next += pitch;
    }
  }

  NormChannel<W> get(int64_t i) const { return {mean[i], scale[i], beta[i], first[i], second[i]}; }

  void set(int64_t i, const NormChannel<W>& channel) const {
    mean[i] = channel.mean, scale[i] = channel.scale, beta[i] = channel.beta;
    first[i] = channel.first, second[i] = channel.second;
  }
};

// Whether the pass that sums g also writes it to `out`, which costs less than computing it again.
bool keeps_g(const NormJob& job) { return job.activation.has_power() && job.out != nullptr; }

template <class To, class From>
void convert(To* to, const From* from, int64_t count) {
  vectorised([=] {
    TF_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) to[i] = downcast<To>(upcast(from[i]));
  });
}

// Converting a 16-bit run touches its memory in one burst, which the processor's own prefetcher
// does not foresee. Asking two runs ahead halves the time of a large bfloat16 tensor on Zen 5.
TF_INLINE void prefetch_later_run(const void* data, int64_t offset, int64_t count) {
  for (int64_t i = 0; i < count; i += 32) prefetch(uintptr_t(data) + 2 * (offset + 2 * kRun + i));
}

template <class W>
const W* loaded(const NormJob& job, const void* data, int64_t offset, int64_t count, W* room) {
  if constexpr (std::is_same_v<W, float>) {
    if (job.dtype == DType::kBFloat16)
      convert(room, static_cast<const BFloat16*>(data) + offset, count);
    if (job.dtype == DType::kFloat16)
      convert(room, static_cast<const Float16*>(data) + offset, count);
    if (itemsize_of(job.dtype) == 2) return room;
  }
  return static_cast<const W*>(data) + offset;
}

template <NormPass kPass, class W, class Act>
void walk_run(Act activation, Columns<W> columns, const W* x, const W* gradient, W* out,
              int64_t count) {
  const auto loop = [=] {
    TF_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; Act::kHasPower && i < count; ++i) {
      columns.power[i] = activation.power(columns.get(i).normalised(x[i]));
    }
    TF_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      NormChannel<W> channel = columns.get(i);
      const W result = normalise<kPass>(activation, channel, x[i],
                                        kReadsGradient<kPass> ? gradient[i] : 0, columns.power[i]);
      if constexpr (kSums<kPass>)
        columns.first[i] = channel.first, columns.second[i] = channel.second;
      if constexpr (!kSums<kPass> || Act::kHasPower) out[i] = result;
    }
  };
  if constexpr (std::is_same_v<W, float>) return vectorised(loop);
  loop();
}

template <NormPass kPass, class W>
void run(const NormJob& job, const Columns<W>& columns, int64_t offset, int64_t count) {
  const bool writes = !kSums<kPass> || (kReadsGradient<kPass> && keeps_g(job));
  if (itemsize_of(job.dtype) == 2) {
    prefetch_later_run(job.x, offset, count);
    if (kReadsGradient<kPass>) prefetch_later_run(job.gradient, offset, count);
    if (writes) prefetch_later_run(job.out, offset, count);
  }
  const W* x = loaded(job, job.x, offset, count, columns.x);
  const W* gradient =
      kReadsGradient<kPass> ? loaded(job, job.gradient, offset, count, columns.gradient) : nullptr;
  const bool is_direct = writes && itemsize_of(job.dtype) == sizeof(W);
  W* out = is_direct ? static_cast<W*>(job.out) + offset : columns.out;
  if constexpr (kPass == NormPass::kStatistics) {
    walk_run<kPass>(Piecewise<W>{}, columns, x, gradient, out, count);
  } else {
    job.activation.with<W>(
        [&](auto each) { walk_run<kPass>(each, columns, x, gradient, out, count); });
  }
  if constexpr (std::is_same_v<W, float>) {
    if (!writes) return;
    if (job.dtype == DType::kBFloat16)
      convert(static_cast<BFloat16*>(job.out) + offset, out, count);
    if (job.dtype == DType::kFloat16) convert(static_cast<Float16*>(job.out) + offset, out, count);
  }
}

// Processes the outer indices [begin, end) of `period` channels, starting at channel `group`.
// `sums` receives two numbers for each of those channels.
template <NormPass kPass, class W>
void walk_task(const NormJob& job, int64_t group, int64_t begin, int64_t end,
               const NormChannel<W>* channels, double* sums) {
  const bool is_last = job.inner == 1;
  const int64_t period = is_last ? job.channels : 1;
  const int64_t length = is_last ? (end - begin) * period : job.inner;
  const int64_t rows = kRun / period >= 16 ? kRun / period / 16 * 16 : (kRun + period - 1) / period;
  const int64_t width = lesser(rows * period, length);
  const Columns<W> columns(width);
  for (int64_t row = 0; row < width; row += period) {
    for (int64_t c = 0; c < period; ++c) columns.set(row + c, channels[group + c]);
  }

  thread_local std::vector<double> totals;
  totals.assign(kSums<kPass> ? 2 * width : 0, 0);
  const auto add_to_totals = [columns, width, to = totals.data()] {
    TF_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < width; ++i) {
      to[i] += columns.first[i], to[width + i] += columns.second[i];
      columns.first[i] = columns.second[i] = 0;
    }
  };
  int runs = 0;
  for (int64_t n = begin; n < (is_last ? begin + 1 : end); ++n) {
    const int64_t start = (n * job.channels + group) * job.inner;
    for (int64_t i = 0; i < length; i += width) {
      run<kPass>(job, columns, start + i, lesser(width, length - i));
      if (kSums<kPass> && ++runs % kRunsInFloat == 0) vectorised(add_to_totals);
    }
  }
  if constexpr (kSums<kPass>) {
    vectorised(add_to_totals);
    for (int64_t c = 0; c < period; ++c) {
      double first = 0, second = 0;
      for (int64_t i = c; i < width; i += period) first += totals[i], second += totals[width + i];
      sums[2 * c] = first, sums[2 * c + 1] = second;
    }
  }
}

// Returns two sums for each channel, if the pass has any.
template <NormPass kPass, class W>
std::vector<double> walk(const NormJob& job, const W* terms = nullptr) {
  const Tasks tasks(job);
  std::vector<NormChannel<W>> channels(job.channels);
  for (int64_t c = 0; c < job.channels; ++c) channels[c] = job.begin<kPass>(c, terms);
  const int64_t size = kSums<kPass> ? 2 * job.channels : 0, count = tasks.groups * tasks.parts;
  std::vector<double> sums(tasks.parts * size);
  const int64_t grain = job.count() * job.channels < kTaskSize ? count : 1;
  parallel_for(count, grain, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const int64_t part = task / tasks.groups, group = task % tasks.groups;
      walk_task<kPass>(job, group, job.outer * part / tasks.parts,
                       job.outer * (part + 1) / tasks.parts, channels.data(),
                       kSums<kPass> ? &sums[part * size + 2 * group] : nullptr);
    }
  });
  for (int64_t part = 1; part < tasks.parts; ++part) {
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[part * size + i];
  }
  return sums;
}

template <class W>
void call_in(NormCall call, NormJob job) {
  std::vector<double> sums(2 * job.channels);
  if (call == NormCall::kForward) {
    if (job.uses_batch_statistics) sums = walk<NormPass::kStatistics, W>(job);
    for (int64_t c = 0; c < job.channels; ++c)
      job.finish_forward<W>(c, sums[2 * c], sums[2 * c + 1]);
  }
  if (call != NormCall::kBackward) return void(walk<NormPass::kApply, W>(job));

  std::vector<W> terms(2 * job.channels);
  if (job.needs_gradient_sums()) {
    sums = walk<NormPass::kGradientSums, W>(job);
    for (int64_t c = 0; c < job.channels; ++c)
      job.finish_backward(c, sums[2 * c], sums[2 * c + 1], terms.data());
    if (keeps_g(job)) {
      job.gradient = job.out;
      job.activation = {Activation::kPiecewise, 1, INFINITY};
    }
  }
  if (job.out != nullptr)
    walk<NormPass::kInputGradient, W>(job, job.uses_batch_statistics ? terms.data() : nullptr);
}

}  // namespace

void batch_norm(NormCall call, const NormJob& job) {
  job.dtype == DType::kFloat64 ? call_in<double>(call, job) : call_in<float>(call, job);
}

}  // namespace torchfast::cpu
