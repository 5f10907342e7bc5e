// The CPU kernels on every instruction set, and the CUDA kernels on the host, against double.
// Built with ASan and UBSan. Each tensor is an allocation of its own that ends with its last
// element.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <thread>

#include "core/isa.h"
#include "cpu/batch_norm.h"
#include "cpu/ema.h"
#include "cpu/fold.h"
#include "cpu/optim.h"
#include "cpu/rnn.h"
#include "cuda/batch_norm.h"
#include "cuda/ema.h"
#include "cuda/fold.h"
#include "cuda/optim.h"
#include "cuda/rnn.h"
#include "cuda/runtime.h"

using namespace torchfast;

#define REQUIRE(condition)                                            \
  if (!(condition)) {                                                 \
    std::printf("line %d: %s does not hold\n", __LINE__, #condition); \
    std::exit(1);                                                     \
  }

namespace {

constexpr DType kFloats[] = {DType::kFloat64, DType::kFloat32, DType::kBFloat16, DType::kFloat16};
constexpr double kEpsilon[] = {0x1p-52, 0x1p-23, 0x1p-7, 0x1p-10};
std::mt19937 generator(0);

// Random values in [low, low + 1), after `offset` elements that must stay zero.
struct Tensor {
  DType dtype;
  int64_t size, offset, itemsize;
  std::vector<char> memory;

  Tensor(DType dtype, int64_t size, double low, int64_t offset = 0)
      : dtype(dtype),
        size(size),
        offset(offset),
        itemsize(with_float_type(dtype, [](auto type) { return sizeof type; })),
        memory((size + offset) * itemsize) {
    for (int64_t i = 0; i < size; ++i) set(i, low + generator() * 0x1p-32);
  }

  char* data() { return memory.data() + offset * itemsize; }
  ChannelValues values() { return {data(), 1, dtype}; }
  double operator[](int64_t i) { return values().get(i); }

  void set(int64_t i, double value) {
    with_float_type(dtype, [&](auto type) {
      reinterpret_cast<decltype(type)*>(data())[i] = downcast<decltype(type)>(value);
    });
  }

  bool is_near(int64_t i, double expected, double slack) {
    const double rounding = kEpsilon[int(dtype)] / 2 * std::abs(expected);
    return std::abs((*this)[i] - expected) <= rounding + slack;
  }

  bool head_is_untouched() { return std::all_of(memory.data(), data(), std::logical_not()); }
};

struct HostWorkspace : cuda::Workspace {
  std::vector<char> memory;

  char* upload(const std::vector<char>& table, size_t spare) override {
    memory = std::vector<char>(table.size() + spare);
    return std::copy_backward(table.begin(), table.end(), memory.data() + table.size());
  }
  void* stream() override { return nullptr; }
  int64_t result() override { return *reinterpret_cast<int64_t*>(memory.data()); }
};

template <const cpu::Walk& walk>
struct Cpu {
  static auto ema(const std::vector<EmaSegment>& s, int averages) {
    return cpu::Ema(s, averages, walk);
  }
  static void update_lists(const std::vector<EmaSegment>& pairs, const EmaStepSource& step) {
    ema(pairs, 1).update(step);
  }
  static auto optim(const std::vector<OptimSegment>& segments) { return cpu::Optim(segments); }
  static auto averages(const std::vector<FusedAverages>& all) { return cpu::OptimAverages(all); }
  static auto fold(const std::vector<FoldJob>& jobs) { return cpu::Fold(jobs); }
  static void norm(NormCall call, const NormJob& job) { cpu::batch_norm(call, job); }
  static void count(const RnnJob& job, int64_t* faults) { cpu::count_rnn(job, faults); }
  static void add(const int64_t* x, int64_t n, TokenTotal* t) { cpu::add_tokens(x, n, t); }
};

struct Cuda {
  static auto ema(const std::vector<EmaSegment>& segments, int averages) {
    return cuda::Ema(std::make_shared<HostWorkspace>(), segments, averages);
  }
  static void update_lists(const std::vector<EmaSegment>& pairs, const EmaStepSource& step) {
    cuda::update_lists(nullptr, pairs, step);
  }
  static auto optim(const std::vector<OptimSegment>& segments) {
    return cuda::Optim(std::make_shared<HostWorkspace>(), segments);
  }
  static auto averages(const std::vector<FusedAverages>& all) {
    return cuda::OptimAverages(std::make_shared<HostWorkspace>(), all);
  }
  static auto fold(const std::vector<FoldJob>& jobs) {
    return cuda::Fold(std::make_shared<HostWorkspace>(), jobs);
  }
  static void norm(NormCall call, const NormJob& job) {
    std::vector<char> scratch(cuda::batch_norm_scratch_bytes(call, job));
    cuda::batch_norm(nullptr, call, job, scratch.data());
  }
  static void count(const RnnJob& job, int64_t* faults) { cuda::count_rnn(nullptr, job, faults); }
  static void add(const int64_t* x, int64_t n, TokenTotal* t) {
    cuda::add_tokens(nullptr, x, n, t);
  }
};

// Around every vector, block and tile boundary, then thousands of tiny ones.
std::vector<int64_t> awkward_sizes() {
  std::vector<int64_t> sizes{0};
  for (int64_t edge = 2; edge <= 1 << 15; edge *= 2)
    sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  for (int i = 0; i < 2000; ++i) sizes.push_back(generator() % 20);
  return sizes;
}

enum class Route { kPlan, kBackground, kLists };

// Sources are far from averages, so an element that is skipped or written twice is far off.
template <class Backend>
void test_ema(DType average_type, DType source_type, int averages, Route route = Route::kPlan) {
  std::vector<Tensor> tensors;
  for (const int64_t size : awkward_sizes()) {
    const int64_t offset = generator() % 9;  // mostly shared, which gives heads before whole units
    for (int k = 0; k <= averages; ++k) {
      const int64_t own = generator() % 4 == 0 ? generator() % 9 : offset;
      tensors.emplace_back(k == 0 ? source_type : average_type, size, k == 0 ? 4 : 1, own);
    }
  }
  std::vector<Tensor> before = tensors;
  std::vector<EmaSegment> segments;
  for (size_t t = 0; t < tensors.size(); t += averages + 1) {
    segments.push_back(
        {tensors[t].data(), {}, tensors[t].size, source_type, average_type, 0, false});
    for (int k = 0; k < averages; ++k) segments.back().averages[k] = tensors[t + 1 + k].data();
  }
  auto kernel = Backend::ema(segments, averages);
  const EmaStep step{1, -1, {0.5, 0.25}};
  cuda::launches = 0;
  if (route == Route::kLists) {
    Backend::update_lists(segments, {step});
  } else {
    kernel.update({{}, &step}, route == Route::kBackground);
    REQUIRE(cuda::launches == (std::is_same_v<Backend, Cuda> ? 1 : 0));
  }

  const double slack = average_type == DType::kFloat64 ? 1e-15 : 5e-7;
  for (size_t t = 0; t < tensors.size(); ++t) {
    const int k = t % (averages + 1);
    REQUIRE(tensors[t].head_is_untouched());
    for (int64_t i = 0; k > 0 && i < tensors[t].size; ++i) {
      const double old = before[t][i];
      REQUIRE(tensors[t].is_near(i, old + step.weights[k - 1] * (before[t - k][i] - old), slack));
    }
  }
  for (const int segment : {30, 45}) {  // in a shared block, and in a whole one
    Tensor& spoiled = tensors[segment * (averages + 1)];
    for (const double value : {HUGE_VAL, std::nan(""), 1.0}) {
      spoiled.set(segment == 30 ? spoiled.size - 1 : spoiled.size / 2, value);
      EmaProgress progress{};
      kernel.scan(&progress, {0, 0, 1, false, 0, {}});
      REQUIRE(progress.nonfinite == !std::isfinite(value));
    }
  }
}

template <class Backend>
void test_a_source_moves_to_any_alignment() {
  Tensor average(DType::kFloat32, 9001, 1), first(DType::kFloat32, 9001, 2);
  auto kernel = Backend::ema(
      {{first.data(), {average.data()}, 9001, DType::kFloat32, DType::kFloat32, 0, false}}, 1);
  for (const int64_t offset : {1, 4, 2, 0}) {
    Tensor source(DType::kFloat32, 9001, 4, offset);
    kernel.move_source(0, source.data());
    kernel.update({{1, -1, {1}}});
    for (int64_t i = 0; i < 9001; ++i) REQUIRE(average[i] == source[i]);
  }
}

template <class Backend>
void test_bytes_are_copied() {
  for (const int64_t size : {1, 15, 16, 17, 40'001}) {
    std::vector<uint8_t> source(size + 3, 7), target(size + 3, 0);
    const EmaSegment segment{&source[3], {&target[3]}, size, DType::kOther, DType::kOther, 0, true};
    Tensor average(DType::kFloat64, 3, 1), floats(DType::kFloat16, 3, 4);
    const EmaSegment other{floats.data(), {average.data()}, 3, floats.dtype, average.dtype, 0,
                           false};
    for (const auto& segments : {std::vector{segment}, std::vector{segment, other}}) {
      std::fill(target.begin(), target.end(), 0);
      Backend::ema(segments, 1).update({{1, -1, {0.5}}});
      REQUIRE(std::count(target.begin(), target.end(), 7) == size && target[2] == 0);
    }
  }
}

template <class Hyper>
GroupOptions options_of(const Hyper& hyper) {
  GroupOptions options{};
  memcpy(options.values, &hyper, sizeof hyper);
  return options;
}

// The moments that a packed word stands for, by the formulas of docs/moments.md.
std::pair<double, double> unpacked(Tensor& words, int64_t i) {
  const int word = reinterpret_cast<uint16_t*>(words.data())[i], r = word >> 6 & 511, s = word & 63;
  const double unit = std::ldexp(1, r < 456 ? r / 8 - 44 : r - 443);
  const double root = unit * (r < 456 ? 1 + r % 8 / 8.0 : 1);
  const double size = std::ldexp(1 + s % 8 / 8.0, s / 8 - 4) - 1 / 16.0;
  return {(word >> 15 ? -unit : unit) * size, root * root};
}

// The second step of parameters in many groups. Some have no gradient, and some no average.
template <class Backend>
void test_optim(DType dtype, DType average_type, bool is_adam, MomentFormat format,
                DType gradient_type) {
  enum { kWeights, kGradient, kFirst, kSecond, kAverage, kEach };
  const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  const DType stored = format == MomentFormat::kFull ? wide : DType::kBFloat16;
  const bool is_packed = format == MomentFormat::kPacked;
  std::vector<int64_t> sizes = awkward_sizes();
  sizes.resize(500);  // more than one launch takes
  std::vector<Tensor> tensors;
  for (const int64_t size : sizes) {
    for (const DType type : {dtype, gradient_type, stored, stored, average_type}) {
      tensors.emplace_back(type, size, 1, generator() % 12 == 0 ? generator() % 9 : 0);
    }
    Tensor& words = tensors[tensors.size() - kEach + kFirst];
    for (int64_t i = 0; is_packed && i < size; ++i) {  // roots from 1 to 2, and sizes up to 1
      reinterpret_cast<uint16_t*>(words.data())[i] =
          (352 + generator() % 8) << 6 | generator() % 32;
    }
  }
  std::vector<Tensor> before = tensors;
  std::vector<float> steps(sizes.size(), 1);
  std::vector<OptimSegment> segments;
  std::vector<FusedAverages> entries;
  std::vector<const void*> gradients;
  std::vector<GroupOptions> groups;
  double squares = 0;
  for (size_t n = 0; n < sizes.size(); ++n) {
    Tensor* t = &tensors[kEach * n];
    if (n % 10 == 0) {
      const double lr = 0.2 + n * 1e-3;
      groups.push_back(is_adam ? options_of(Adam<float>::Hyper{lr, 0.1, 0.9, 0.99, 1e-8, 1, 0})
                               : options_of(MomentumSgd<float>::Hyper{lr, 0.1, 0.9, 0, 0}));
    }
    segments.push_back({t[kWeights].data(),
                        {t[kFirst].data(), is_adam && !is_packed ? t[kSecond].data() : nullptr},
                        &steps[n],
                        nullptr,
                        sizes[n],
                        dtype,
                        is_adam ? 0 : 2,
                        int32_t(n / 10),
                        uint32_t(n),
                        format,
                        gradient_type});
    entries.push_back(
        {{t[kWeights].data(), {t[kAverage].data()}, sizes[n], dtype, average_type, 0, false},
         n % 5 != 3});
    gradients.push_back(n % 7 != 2 && sizes[n] > 0 ? t[kGradient].data() : nullptr);
    for (int64_t i = 0; gradients[n] && i < sizes[n]; ++i)
      squares += t[kGradient][i] * t[kGradient][i];
  }
  auto kernel = Backend::optim(segments);
  const auto averages = Backend::averages(entries);
  StepRecord record{};
  const float scale = 2;
  Tensor moved(dtype, sizes[43], 1, 1);  // to an unaligned address
  tensors[kEach * 43] = before[kEach * 43] = moved;
  kernel.move_weights(43, tensors[kEach * 43].data());
  kernel.decide(gradients, {{100, nullptr}, {HUGE_VAL, nullptr}, true, true, &scale, nullptr},
                &record);
  kernel.step(gradients, groups, &record, &averages, {{1, -1, {0.25}}});
  REQUIRE(std::abs(record.norm * scale / std::sqrt(squares) - 1) < 1e-7 && !record.skip);

  std::vector<double> sums(sizes.size());
  kernel.write_squares(sums.data());
  double total = 0;
  for (size_t n = 0; n < sums.size(); ++n) {
    REQUIRE((sums[n] > 0) == (gradients[n] != nullptr));
    total += sums[n];
  }
  REQUIRE(std::abs(total / squares - 1) < 1e-7);

  const double slack = dtype == DType::kFloat64 ? 1e-14 : 2e-6;
  const double dither = itemsize_of(dtype) == 2 ? kEpsilon[int(dtype)] / 2 : 0;  // half a step more
  for (size_t n = 0; n < sizes.size(); ++n) {
    Tensor *now = &tensors[kEach * n], *old = &before[kEach * n];
    const double lr = groups[n / 10].values[0].number;
    REQUIRE(steps[n] == 1 + (gradients[n] != nullptr));
    for (int k = 0; k < kEach; ++k) REQUIRE(now[k].head_is_untouched());
    for (int64_t i = 0; i < sizes[n]; ++i) {
      double p = old[kWeights][i], m = old[kFirst][i], v = old[kSecond][i];
      if (is_packed) std::tie(m, v) = unpacked(old[kFirst], i);
      const double g = old[kGradient][i] / scale * 100 / (record.norm + 1e-6), a = old[kAverage][i];
      if (gradients[n] && is_adam) {
        m = 0.9 * m + 0.1 * g, v = 0.99 * v + 0.01 * g * g;
        p = p * (1 - lr * 0.1) - lr * m / 0.19 / (std::sqrt(v / (1 - 0.99 * 0.99)) + 1e-8);
      } else if (gradients[n]) {
        m = 0.9 * m + g + 0.1 * p, p -= lr * m;
      }
      REQUIRE(now[kWeights].is_near(i, p, slack + dither * std::abs(p)));
      if (is_packed) {  // each is off by one code at most
        const auto [first, second] = unpacked(now[kFirst], i);
        REQUIRE(std::abs(std::sqrt(second / v) - 1) <= 0.126);
        REQUIRE(std::abs(first - m) <= (std::abs(m) + std::sqrt(second) / 16) / 8 + slack);
      } else {
        const double noise = stored == DType::kBFloat16 ? 0x1p-8 : 0;
        REQUIRE(now[kFirst].is_near(i, m, slack + noise * std::abs(m)));
        REQUIRE(now[kSecond].is_near(i, v, slack + noise * v));
      }
      REQUIRE(
          now[kAverage].is_near(i, a + entries[n].count * 0.25 * (now[kWeights][i] - a), slack));
    }
  }
}

// The weights are (groups, inputs, width, kernel), as those of a transposed convolution.
template <class Backend>
void test_fold(DType dtype) {
  std::vector<Tensor> tensors;
  std::vector<FoldJob> jobs;
  tensors.reserve(6 * 300);
  for (int n = 0; n < 300; ++n) {
    const int64_t groups = 1 + generator() % 3, inputs = 1 + generator() % 3;
    const int64_t width = 1 + generator() % 9, kernel = n % 50 == 0 ? 4099 : 1 + generator() % 20;
    const int64_t numel = groups * inputs * width * kernel;
    Tensor* t = &tensors.emplace_back(dtype, numel, 1, n % 5);
    for (int k = 0; k < 5; ++k)
      tensors.emplace_back(k ? kFloats[n % 4] : dtype, groups * width, k < 4 ? k + 1 : 9);
    jobs.push_back({t[0].data(), dtype, t[1].values(), t[2].values(), t[3].values(), t[4].values(),
                    t[5].values(), 0.01, numel, groups, numel / groups, width, kernel, 0});
  }
  std::vector<Tensor> before = tensors;
  auto kernel = Backend::fold(jobs);
  cuda::launches = 0;
  REQUIRE(kernel.check() == kNoFaultCode);
  kernel.apply();
  REQUIRE(cuda::launches == (std::is_same_v<Backend, Cuda> ? 2 : 0));

  for (size_t n = 0; n < jobs.size(); ++n) {
    const FoldJob& job = jobs[n];
    Tensor *now = &tensors[6 * n], *old = &before[6 * n];
    const auto scale = [&](int64_t c) { return old[4][c] / std::sqrt(old[3][c] + 0.01); };
    REQUIRE(now[0].head_is_untouched());
    for (int64_t c = 0; c < job.channels(); ++c) {
      REQUIRE(now[1].is_near(c, scale(c) * (old[1][c] - old[2][c]) + old[5][c], 0));
    }
    for (int64_t i = 0; i < job.numel; ++i) {
      const int64_t c = i / job.group_stride * job.width + i / job.channel_stride % job.width;
      REQUIRE(now[0].is_near(i, scale(c) * old[0][i], 0));
    }
  }
  tensors[6 * 200 + 3].set(0, -1);
  REQUIRE(Backend::fold(jobs).check() == fault_code(200, kBadStatistic));
  const double largest[] = {1.7e308, 3e38, 3e38, 6e4};
  tensors[6 * 100].set(jobs[100].numel - 1, largest[int(dtype)]);
  REQUIRE(Backend::fold(jobs).check() == fault_code(100, kFoldOverflow));
}

template <class Backend>
void test_rnn(int64_t rows, int64_t columns) {
  std::vector<int64_t> hidden(rows), lengths(columns), macs(rows * columns), other(macs);
  for (int64_t& h : hidden) h = 1 + generator() % 70'000;
  for (int64_t& n : lengths) n = generator() % 100;
  const int64_t zero = 0, one = 1;
  const IntMatrix no{&zero, 0, 0}, yes{&one, 0, 0};
  const RnnJob job{
      {4, 8, 8},   {yes, {hidden.data(), 1, 0}, yes, no, yes, no, {lengths.data(), 0, 1}},
      macs.data(), other.data(),
      rows,        columns};
  int64_t faults = 0;
  Backend::count(job, &faults);
  REQUIRE(faults == 0);
  for (int64_t i = 0; i < rows * columns; ++i) {
    const int64_t h = hidden[i / columns], n = lengths[i % columns];
    REQUIRE(macs[i] == 4 * h * (1 + h) * n && other[i] == 16 * h * n);
  }
  TokenTotal total{5, 0};
  Backend::add(lengths.data(), columns, &total);
  REQUIRE(total.faults == 0 && total.tokens == std::accumulate(lengths.begin(), lengths.end(), 5));
  if (macs.empty()) return;

  lengths.back() = INT64_MAX;
  Backend::count(job, &faults);
  Backend::add(lengths.data(), columns, &total);
  REQUIRE(faults == kCountOverflow && total.faults == kCountOverflow);
  lengths.back() = hidden.back() = INT64_MIN;
  Backend::count(job, &faults);
  Backend::add(lengths.data(), columns, &total);
  REQUIRE(faults == 7 && total.faults == (kCountOverflow | kNegativeLength));
}

// Only the last two blocks run, so only a few pages of the mapping are ever touched.
void test_cuda_indices_past_32_bits() {
  const int64_t width = 1024, run = (int64_t{1} << 22) + 1, size = width * run, tail = 5000;
  auto* memory = static_cast<float*>(mmap(nullptr, 2 * size * sizeof(float), PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  REQUIRE(memory != MAP_FAILED);
  float *average = memory, *source = memory + size;
  std::fill(source + size - tail, source + size, 8.0f);
  const auto tail_is = [&](float x) { return std::count(source - tail, source, x) == tail; };
  cuda::block_limit = 3;
  const EmaSegment segment{source, {average}, size, DType::kFloat32, DType::kFloat32, 0, false};
  Cuda::ema({segment}, 1).update({{1, -1, {0.25}}});
  REQUIRE(tail_is(2));

  Tensor ones(DType::kFloat32, width, 1), gamma = ones;
  ones.set(width - 1, 1), gamma.set(width - 1, 3e38);
  const ChannelValues one = ones.values();
  auto fold = Cuda::fold({{average, DType::kFloat32, one, one, one, gamma.values(), one, 0, size, 1,
                           size, width, run, 0}});
  REQUIRE(fold.check() == fault_code(0, kFoldOverflow));  // so it found the last channel
  cuda::block_limit = INT64_MAX;
  munmap(memory, 2 * size * sizeof(float));
}

// With SiLU and batch statistics. `offset` takes the tensors off their alignment.
template <class Backend>
void test_batch_norm(DType dtype, int64_t outer, int64_t channels, int64_t inner, int64_t offset) {
  const int64_t size = outer * channels * inner, n = outer * inner;
  const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  Tensor x(dtype, size, 3, offset), gradient(dtype, size, 0, offset);
  Tensor out(dtype, size, 9, offset), of_x(dtype, size, 9, offset);
  Tensor coefficients(wide, 4 * channels, 9), gamma(wide, channels, 1), beta(wide, channels, 0);
  Tensor of_gamma(wide, channels, 9), of_beta(wide, channels, 9);
  NormJob job{dtype,
              outer,
              channels,
              inner,
              {Activation::kSilu, 0, 0},
              true,
              x.data(),
              nullptr,
              out.data(),
              coefficients.data(),
              gamma.values(),
              beta.values(),
              {},
              {},
              0.1,
              0.01};
  Backend::norm(NormCall::kForward, job);
  job.gradient = gradient.data(), job.out = of_x.data();
  job.gamma = of_gamma.values(), job.beta = of_beta.values();
  Backend::norm(NormCall::kBackward, job);

  const double slack = 1e-5 + 16 * kEpsilon[int(dtype)];
  for (int64_t c = 0; c < channels; ++c) {
    const auto at = [&](int64_t i) { return (i / inner * channels + c) * inner + i % inner; };
    const auto mean_of = [&](auto value) {
      double sum = 0;
      for (int64_t i = 0; i < n; ++i) sum += value(at(i));
      return sum / n;
    };
    const double mean = mean_of([&](int64_t i) { return x[i]; });
    const double deviation = sqrt(0.01 + mean_of([&](int64_t i) { return pow(x[i] - mean, 2); }));
    const auto unit = [&](int64_t i) { return (x[i] - mean) / deviation; };
    const auto u = [&](int64_t i) { return unit(i) * gamma[c] + beta[c]; };
    const auto g = [&](int64_t i) {
      const double s = 1 / (1 + exp(-u(i)));
      return gradient[i] * s * (1 + u(i) * (1 - s));
    };
    const double first = mean_of(g), second = mean_of([&](int64_t i) { return g(i) * unit(i); });
    REQUIRE(of_beta.is_near(c, first * n, 1e-5 * n) && of_gamma.is_near(c, second * n, 1e-5 * n));
    for (int64_t k = 0, i; k < n; ++k) {
      REQUIRE(out.is_near(i = at(k), u(at(k)) / (1 + exp(-u(at(k)))), 1e-5));
      REQUIRE(of_x.is_near(i, gamma[c] / deviation * (g(i) - first - unit(i) * second), 4 * slack));
    }
  }
  REQUIRE(out.head_is_untouched() && of_x.head_is_untouched());
}

int32_t on_three_threads(int64_t, int64_t end, int64_t, Chunk chunk, void* context) {
  std::thread a(chunk, 0, end / 3, context), b(chunk, end / 3, end / 2 + 1, context);
  chunk(end / 2 + 1, end, context);
  a.join(), b.join();
  return 0;
}

template <class Backend>
void test_all(const std::string& name) {
  for (const DType average : kFloats) {
    for (const DType source : kFloats) test_ema<Backend>(average, source, 1);
    test_ema<Backend>(average, DType::kFloat32, 2);
    if (std::is_same_v<Backend, Cuda>) {
      for (const DType source : kFloats) test_ema<Backend>(average, source, 1, Route::kLists);
      test_ema<Backend>(average, DType::kFloat32, 1, Route::kBackground);
    }
    const DType fused_average = is_average_type(average) ? average : DType::kFloat32;
    for (const bool is_adam : {true, false}) {
      const auto test = [&](MomentFormat format) {
        test_optim<Backend>(average, fused_average, is_adam, format, average);
        if (average == DType::kBFloat16)
          test_optim<Backend>(average, DType::kFloat32, is_adam, format, DType::kFloat32);
      };
      test(MomentFormat::kFull);
      if (average == DType::kFloat64) continue;
      test(MomentFormat::kBFloat16);
      if (is_adam) test(MomentFormat::kPacked);
    }
    test_fold<Backend>(average);
    for (const int64_t offset : {0, 1}) {
      test_batch_norm<Backend>(average, 37, 24, 1, offset);
      test_batch_norm<Backend>(average, 3, 2, 520, offset);
    }
    test_batch_norm<Backend>(average, 3, 515, 1, 0);
    test_batch_norm<Backend>(average, 5, 3, 49, 0);
  }
  test_batch_norm<Backend>(DType::kFloat32, 17'001, 8, 1, 0);  // several tasks
  test_a_source_moves_to_any_alignment<Backend>();
  test_bytes_are_copied<Backend>();
  for (const int64_t columns : {0, 1, 255, 256, 257, 70'001}) {
    for (const int64_t rows : {1, 3}) test_rnn<Backend>(rows, columns);
  }
  std::printf("%s passed\n", name.c_str());
}

}  // namespace

int main() {
  set_parallel_for(on_three_threads);
  for (const std::string& isa : available_isas()) {
    set_isa(isa);
    test_all<Cpu<cpu::kStraight>>(isa);
  }
  test_all<Cpu<cpu::kInterleaved>>("interleaved");
  test_cuda_indices_past_32_bits();
  test_all<Cuda>("cuda");
}
