#include <algorithm>
#include <map>
#include <tuple>

#include "cuda/optim.h"
#include "cuda/pack.h"

namespace torchfast::cuda {
namespace {

constexpr int kWidth = 4;  // the elements of a unit of the grid
constexpr int64_t kApart = kThreads * kWidth;
// A thread spends some 170 instructions on finding its part. On an H200, blocks of 2,048 to 8,192
// float32 elements were all within 2% of each other.
constexpr int kUnits = 8;
constexpr int64_t kBlockElements = kApart * kUnits;
constexpr int kBatch = 448;

TF_INLINE bool is_aligned(const void* address) { return uintptr_t(address) % 16 == 0; }

// One parameter of a batch. No block spans two parameters.
struct Item {
  OptimSegment segment;
  int32_t position;  // among all segments
};

// The arguments that the kernels over a batch have in common.
struct BatchArguments {
  Grid<Item> grid;
  const void* gradients[kBatch];

  BatchArguments(Grid<Item> grid, const std::vector<int32_t>& segments, const Optim::Gradients& all)
      : grid(grid), gradients{} {
    for (size_t i = 0; i < segments.size(); ++i) gradients[i] = all[segments[i]];
  }

  // The first element of a block, within the item that it belongs to.
  TF_DEVICE int64_t begin_of(int64_t block, int32_t item) const {
    return block * kBlockElements - grid.first_unit[item] * kWidth;
  }
};

// Writes each block's sum of squares to a slot of its own. A thread adds the same elements in the
// same order however they are aligned, so the sum is the same on every rank.
template <class P>
struct SumSquares {
  using Compute = decltype(upcast(P{}));

  BatchArguments batch;
  double* block_sums;

  TF_DEVICE void operator()(int64_t block, int thread) const {
    const double sum = block_sum(thread, [&](int each) { return sum_of_thread(block, each); });
    if (thread == 0) block_sums[block] = sum;
  }

  TF_DEVICE double sum_of_thread(int64_t block, int thread) const {
    const int32_t item = batch.grid.first_item[block];
    const P* gradients = static_cast<const P*>(batch.gradients[item]);
    if (gradients == nullptr) return 0;
    const int64_t size = batch.grid.items[item].segment.size, begin = batch.begin_of(block, item);
    const bool is_whole = begin + kBlockElements <= size && is_aligned(gradients);
    Pack<P, kWidth> packs[kUnits];
    if (is_whole) {
      TF_UNROLL for (int n = 0; n < kUnits; ++n) {
        packs[n].load(gradients + begin + n * kApart + thread * kWidth);
      }
    } else {
      TF_UNROLL for (int n = 0; n < kUnits; ++n) {
        TF_UNROLL for (int k = 0; k < kWidth; ++k) {
          const int64_t i = begin + n * kApart + thread * kWidth + k;
          packs[n].values[k] = i < size ? gradients[i] : P{};
        }
      }
    }
    // Most GPUs are slow in float64, so it is used only if the sum leaves float32's range.
    const Compute sum = add_squares<Compute>(packs);
    return sum > Compute(1e-30) && is_finite(sum) ? sum : add_squares<double>(packs);
  }

  template <class Sum>
  static TF_DEVICE Sum add_squares(const Pack<P, kWidth> (&packs)[kUnits]) {
    Sum sum = 0;
    TF_UNROLL for (int n = 0; n < kUnits; ++n) {
      Sum of_unit = 0;  // short sums round less than one long sum
      TF_UNROLL for (int k = 0; k < kWidth; ++k) {
        const Sum value = upcast(packs[n].values[k]);
        of_unit += value * value;
      }
      sum += of_unit;
    }
    return sum;
  }
};

// One block, which adds the slots in a fixed order and writes the record.
struct Decide {
  const double* block_sums;
  int64_t count;
  StepOptions options;
  StepRecord* record;

  TF_DEVICE void operator()(int64_t, int thread) const {
    const double sum = block_sum(thread, [&](int each) {
      double own = 0;
      TF_UNROLL_16 for (int64_t i = each; i < count; i += kThreads) own += block_sums[i];
      return own;
    });
    if (thread == 0) *record = options.decide(sum);
  }
};

// One block for each item of a batch, which adds that item's slots.
struct SumOfItem {
  Grid<Item> grid;
  const double* block_sums;
  double* sums;

  TF_DEVICE void operator()(int64_t index, int thread) const {
    const double* slots = block_sums + grid.first_unit[index] * kWidth / kBlockElements;
    const int64_t size = grid.items[index].segment.size;
    const double sum = block_sum(thread, [&](int each) {
      double own = 0;
      for (int64_t i = each; i * kBlockElements < size; i += kThreads) own += slots[i];
      return own;
    });
    if (thread == 0) sums[grid.items[index].position] = sum;
  }
};

// Runs `prepare` with one thread per segment. The groups' hyperparameters are kernel arguments.
struct Prepare {
  static constexpr int kGroups = 40, kSegments = 4096;

  const OptimSegment* segments;
  Coefficients* coefficients;
  const StepRecord* record;
  int32_t count, first_group;
  uint32_t has_gradient[kSegments / 32];
  GroupOptions groups[kGroups];

  TF_DEVICE void operator()(int64_t block, int thread) const {
    const int64_t i = block * kThreads + thread;
    if (i >= count) return;
    prepare(segments[i], groups[segments[i].group - first_group], record,
            has_gradient[i / 32] >> i % 32 & 1, coefficients[i]);
  }
};

// The pass over the weights, their gradients, their moments and their averages.
template <class Step>
struct Pass {
  using P = typename Step::Weight;
  using G = typename Step::Gradient;
  using Stored = typename Step::Stored;
  using Format = typename Step::Format;
  // The elements that a thread takes at a time: 16 bytes of each moment, or else of the weights.
  static constexpr int kAtOnce = (Step::kArrays > 0 ? sizeof(Stored) == 2 : sizeof(P) == 2) ? 8 : 4;
  // Four blocks on a multiprocessor, at 64 registers, overlap the arithmetic with the memory
  // traffic. The rules with one moment would then spill for float16.
  static constexpr bool kNeedsMore = std::is_same_v<P, Float16> && Step::Rule::kMoments == 1;
  static constexpr int kMinBlocks = sizeof(P) < 8 ? kRoundingBlocks - kNeedsMore : 1;

  // A block's part of a parameter. The addresses are those of its first element.
  struct Part {
    P* weights;
    const G* gradients;  // null if only the averages move
    Stored* moments[kMaxMoments];
    float* average;  // the first one, if it is float32 and is blended, as is usual; else null
    Blend<float, P> blend;
    const FusedAverages* further_averages;  // null unless there is another one
    int64_t begin;
  };

  BatchArguments batch;
  const Coefficients* coefficients;
  const OptimAverages::Entry* all_averages;  // may be null
  EmaStepSource ema_source;

  TF_DEVICE void operator()(int64_t block, int thread) const {
    const int32_t index = batch.grid.first_item[block];
    const OptimSegment segment = batch.grid.items[index].segment;
    const int32_t position = batch.grid.items[index].position;
    const int64_t begin = batch.begin_of(block, index);
    Part part{static_cast<P*>(segment.weights) + begin, nullptr, {}, nullptr, {}, nullptr, begin};
    bool aligned = is_aligned(segment.weights);
    TF_UNROLL for (int k = 0; k < Step::kArrays; ++k) {
      part.moments[k] = static_cast<Stored*>(segment.moments[k]) + begin;
      aligned &= is_aligned(segment.moments[k]);
    }
    if (coefficients[position].is_stepped) {
      part.gradients = static_cast<const G*>(batch.gradients[index]) + begin;
    }
    if (all_averages != nullptr && ema_source.get().active &&
        all_averages[position].averages.count) {
      const FusedAverages& averages = all_averages[position].averages;
      aligned &= all_averages[position].aligned;
      part.blend = Blend<float, P>(averages.segment, ema_source.get(), 0);
      const bool is_usual =
          averages.segment.average_type == DType::kFloat32 && part.blend.is_mixing();
      if (is_usual) part.average = static_cast<float*>(averages.segment.averages[0]) + begin;
      if (averages.count > is_usual) part.further_averages = &averages;
    } else if (part.gradients == nullptr) {
      return;
    }
    const Step step(coefficients[position]);

    const int size = int(lesser(segment.size - begin, kBlockElements));
    TF_NO_UNROLL for (int i = thread * kAtOnce; i < size; i += kThreads * kAtOnce) {
      const bool is_whole = aligned && i + kAtOnce <= size;
      if (is_whole && update<kAtOnce, typename Format::Usual>(step, part, i)) continue;
      TF_NO_UNROLL for (int k = i; k < lesser(size, i + kAtOnce); ++k)
          update<1, Format>(step, part, k);
    }
  }

  // Updates `kCount` elements from element `i` of the part on. All loads are issued first, so that
  // they overlap. Returns false, having written nothing, if `Coding` does not cover the values.
  template <int kCount, class Coding>
  TF_DEVICE bool update(const Step& step, const Part& part, int i) const {
    Pack<P, kCount> weights;
    Pack<float, kCount> average;
    weights.load(part.weights + i);
    if (part.average != nullptr) average.load(part.average + i);

    if (part.gradients != nullptr) {
      Pack<G, kCount> gradients;
      Pack<Stored, kCount> moments[kMaxMoments];
      TF_UNROLL for (int k = 0; k < Step::kArrays; ++k) moments[k].load(part.moments[k] + i);
      if (is_aligned(part.gradients)) {
        gradients.load(part.gradients + i);
      } else {  // as in DDP's buckets, after a parameter of an odd size
        gradients.load_unaligned(part.gradients + i);
      }
      if (!step.template run<Coding>(weights.values, gradients.values, moments[0].values,
                                     moments[1].values, uint32_t(part.begin) + i, kCount)) {
        return false;
      }
      weights.store(part.weights + i);
      TF_UNROLL for (int k = 0; k < Step::kArrays; ++k) moments[k].store(part.moments[k] + i);
    }
    if (part.average != nullptr) {
      TF_UNROLL for (int k = 0; k < kCount; ++k) {
        average.values[k] = part.blend.moved(average.values[k], weights.values[k]);
      }
      average.store(part.average + i);
    }
    if (part.further_averages != nullptr) update_further_averages<kCount>(part, i);
    return true;
  }

  template <int kCount>
  TF_DEVICE void update_further_averages(const Part& part, int i) const {
    const FusedAverages& averages = *part.further_averages;
    TF_NO_UNROLL for (int k = part.average != nullptr; k < averages.count; ++k) {
      with_average_type(averages.segment.average_type, [&](auto a) {
        using A = decltype(a);
        A* address = static_cast<A*>(averages.segment.averages[k]) + part.begin + i;
        Pack<A, kCount> average;
        Pack<P, kCount> weights;  // they are in the cache, and keeping them would cost registers
        average.load(address);
        weights.load(part.weights + i);
        Blend<A, P>(averages.segment, ema_source.get(), k)(average.values, weights.values,
                                                           part.begin + i, kCount);
        average.store(address);
      });
    }
  }
};

struct MoveWeights {
  Item* item;
  void* weights;

  TF_DEVICE void operator()(int64_t, int thread) const {
    if (thread == 0) item->segment.weights = weights;
  }
};

}  // namespace

OptimAverages::OptimAverages(std::shared_ptr<Workspace> workspace,
                             const std::vector<FusedAverages>& entries)
    : workspace_(std::move(workspace)) {
  std::vector<Entry> described;
  for (const FusedAverages& entry : entries) {
    const auto* addresses = entry.segment.averages;
    described.push_back({entry, std::all_of(addresses, addresses + entry.count, is_aligned)});
  }
  TableBuilder table(0);
  const size_t offset = table.append(described);
  entries_ = reinterpret_cast<const Entry*>(workspace_->upload(table.bytes(), 0) + offset);
}

Optim::Optim(std::shared_ptr<Workspace> workspace, const std::vector<OptimSegment>& segments)
    : workspace_(std::move(workspace)), item_offsets_(segments.size()) {
  std::map<std::tuple<DType, DType, int32_t, MomentFormat>, std::vector<Item>> by_kernel;
  for (const OptimSegment& s : segments) {
    if (s.size > 0)
      by_kernel[{s.dtype, s.gradient_dtype, s.rule, s.format}].push_back(
          {s, int32_t(group_of_.size())});
    group_of_.push_back(s.group);
  }
  TableBuilder table(0);
  const size_t segments_offset = table.append(segments);
  for (const auto& [kernel, all] : by_kernel) {
    for (size_t first = 0; first < all.size(); first += kBatch) {
      const std::vector<Item> items(all.begin() + first,
                                    all.begin() + std::min(first + kBatch, all.size()));
      const auto units = [](const Item& item) {
        return divide_up(item.segment.size, kBlockElements) * (kBlockElements / kWidth);
      };
      Batch& batch = batches_.emplace_back(
          Batch{items[0].segment, {}, table.add_grid(items, units, kUnits), blocks_});
      for (const Item& item : items) {
        item_offsets_[item.position] = batch.offsets.items + batch.segments.size() * sizeof(Item);
        batch.segments.push_back(item.position);
      }
      blocks_ += batch.offsets.units / batch.offsets.units_per_block;
    }
  }
  const size_t spare = segments.size() * sizeof(Coefficients) + blocks_ * sizeof(double);
  table_ = workspace_->upload(table.bytes(), spare);
  segments_ = reinterpret_cast<const OptimSegment*>(table_ + segments_offset);
  coefficients_ = reinterpret_cast<Coefficients*>(table_ + table.bytes().size());
  block_sums_ = reinterpret_cast<double*>(coefficients_ + segments.size());
}

void Optim::decide(const Gradients& gradients, const StepOptions& options,
                   StepRecord* record) const {
  void* stream = workspace_->stream();
  for (size_t i = 0; options.has_norm && i < batches_.size(); ++i) {
    const Batch& batch = batches_[i];
    const BatchArguments arguments(batch.offsets.at<Item>(table_), batch.segments, gradients);
    with_float_type(batch.sample.gradient_dtype, [&](auto p) {
      launch(stream, arguments.grid.blocks,
             SumSquares<decltype(p)>{arguments, block_sums_ + batch.first_block});
    });
  }
  launch(stream, 1, Decide{block_sums_, options.has_norm ? blocks_ : 0, options, record});
}

void Optim::write_squares(double* sums) const {
  for (const Batch& batch : batches_) {
    launch(workspace_->stream(), batch.segments.size(),
           SumOfItem{batch.offsets.at<Item>(table_), block_sums_ + batch.first_block, sums});
  }
}

void Optim::prepare_all(void* stream, const Gradients& gradients,
                        const std::vector<GroupOptions>& groups, const StepRecord* record) const {
  for (size_t i = 0; i < group_of_.size();) {
    Prepare kernel{segments_ + i, coefficients_ + i, record, 0, group_of_[i], {}, {}};
    for (; i < group_of_.size() && kernel.count < Prepare::kSegments; ++i, ++kernel.count) {
      const int32_t group = group_of_[i] - kernel.first_group;
      if (group >= Prepare::kGroups) break;
      kernel.groups[group] = groups[group_of_[i]];
      kernel.has_gradient[kernel.count / 32] |= uint32_t(gradients[i] != nullptr)
                                                << kernel.count % 32;
    }
    launch(stream, divide_up(kernel.count, kThreads), kernel);
  }
}

void Optim::step(const Gradients& gradients, const std::vector<GroupOptions>& groups,
                 const StepRecord* record, const OptimAverages* averages,
                 const EmaStepSource& ema_step) const {
  void* stream = workspace_->stream();
  const OptimAverages::Entry* entries = averages != nullptr ? averages->entries() : nullptr;
  prepare_all(stream, gradients, groups, record);
  for (const Batch& batch : batches_) {
    const BatchArguments arguments(batch.offsets.at<Item>(table_), batch.segments, gradients);
    with_element_step(batch.sample, [&](auto tag) {
      launch(stream, arguments.grid.blocks,
             Pass<typename decltype(tag)::Type>{arguments, coefficients_, entries, ema_step});
    });
  }
}

// A kernel writes the address, because a copy from the host would synchronize.
void Optim::move_weights(size_t segment, void* weights) const {
  if (const size_t offset = item_offsets_.at(segment)) {
    launch(workspace_->stream(), 1, MoveWeights{reinterpret_cast<Item*>(table_ + offset), weights});
  }
}

}  // namespace torchfast::cuda
