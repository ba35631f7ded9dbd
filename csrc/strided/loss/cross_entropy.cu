// A block takes a row. It keeps as much of it as fits in shared memory between its two passes, and reads the rest
// twice.
#include "strided/arch/memory.cuh"
#include "strided/device/launch.cuh"
#include "strided/loss/cross_entropy.h"
#include "strided/reduce/functors/logsumexp.cuh"

namespace strided::loss {
namespace {

using reduce::Group, reduce::kGroup;

static_assert(kGroup == kLogitGroup);

struct Params : CrossEntropy {
  int kept_groups;
  double inner, cap;  // a logit z counts as inner * z, or if the cap is not 0 as cap * tanh(inner * z)
};

template <class T>
struct Totals {
  typename reduce::LogSumExp<T>::State exponentials;
  Wide<T> weights, weighted_logits;  // for label smoothing
};

template <class T, bool kSmooths, bool kMaps>
__global__ void __launch_bounds__(kMostThreads, 2) cross_entropy_kernel(const __grid_constant__ Params p) {
  using W = Wide<T>;
  constexpr int kRound = sizeof(T) == 2 ? kGroupsInFlight : sizeof(T) == 4 ? 2 : 1;
  using Logit = std::conditional_t<kMaps, W, T>;
  Totals<Logit>* of_warps = shared_memory<Totals<Logit>>();
  const reduce::LogSumExp<Logit> op{};
  const W inner = p.inner, cap = p.cap;
  const auto mapped = [&](T stored) -> Logit {
    if constexpr (kMaps) {
      return cap != 0 ? cap * tanh(inner * widen(stored)) : inner * widen(stored);
    } else {
      return stored;
    }
  };
  T *row = static_cast<T*>(p.logits) + blockIdx.x * p.pitch, *kept = reinterpret_cast<T*>(of_warps + kMostThreads / 32);
  const int classes = p.classes, groups = (classes + kGroup - 1) / kGroup, threads = blockDim.x;
  const int64_t target = p.targets[blockIdx.x];
  const bool counts = target != p.ignored && target >= 0 && target < classes;
  const W* class_weights = static_cast<const W*>(p.class_weights);
  const auto weight_of = [&](int c) { return c >= classes ? 0 : class_weights != nullptr ? class_weights[c] : 1; };
  if (!counts) {
    if (threadIdx.x == 0) static_cast<W*>(p.losses)[blockIdx.x] = 0;
    const Group<T> zeros = {};
    for (int g = threadIdx.x; g < groups && p.differentiates; g += threads) store_vectors(row + g * kGroup, zeros);
    return;
  }

  // A thread reads only what it has copied itself.
  constexpr int kVectors = sizeof(Group<T>) / sizeof(uint4);
  for (int g = threadIdx.x; g < p.kept_groups; g += threads) {
#pragma unroll
    for (int v = g * kVectors; v < (g + 1) * kVectors; ++v)
      copy_async(reinterpret_cast<uint4*>(kept) + v, reinterpret_cast<const uint4*>(row) + v);
  }
  const auto for_each_group = [&](auto visit) {
#pragma unroll 1
    for (int last = (groups - 1) / threads * threads + threadIdx.x; last >= 0; last -= kRound * threads) {
      Group<T> values[kRound];
#pragma unroll
      for (int u = 0, g = last; u < kRound; ++u, g -= threads) {
        if (g >= p.kept_groups && g < groups) load_vectors(values[u], row + g * kGroup);
      }
      if (last - (kRound - 1) * threads < p.kept_groups) wait_for_copies();
#pragma unroll
      for (int u = 0, g = last; u < kRound; ++u, g -= threads) {
        if (g < 0 || g >= groups) continue;
        if (g < p.kept_groups) load_vectors(values[u], kept + g * kGroup);
        Group<Logit> logits;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) logits[i] = mapped(values[u][i]);
        if (g == groups - 1) {
#pragma unroll
          for (int i = 0; i < kGroup; ++i) logits[i] = g * kGroup + i < classes ? logits[i] : op.pad({});
        }
        visit(g, logits);
      }
    }
  };

  const W chosen = widen(mapped(row[target])), own_weight = (1 - W(p.smoothing)) * weight_of(target);
  Totals<Logit> totals{op.start(0), 0, 0};
  for_each_group([&](int g, const Group<Logit>& values) {
    op.absorb(totals.exponentials, values, kGroup, 0);
#pragma unroll
    for (int i = 0; kSmooths && i < kGroup && g * kGroup + i < classes; ++i) {
      totals.weights += weight_of(g * kGroup + i);
      totals.weighted_logits += weight_of(g * kGroup + i) * (widen(values[i]) - chosen);
    }
  });
  const auto merge_lanes = [&] {
    for (int distance = 16; distance > 0; distance /= 2) {
      const Totals<Logit> other = shuffle_xor(totals, distance);
      totals = {op.merge(totals.exponentials, other.exponentials), totals.weights + other.weights,
                totals.weighted_logits + other.weighted_logits};
    }
  };
  merge_lanes();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = totals;
  __syncthreads();
  totals = threadIdx.x % 32 < threads / 32 ? of_warps[threadIdx.x % 32] : Totals<Logit>{op.start(0), 0, 0};
  merge_lanes();

  // An infinite logit makes the whole row NaN, as it does in torch's log_softmax.
  const W top = totals.exponentials.top, sum = isinf(top) ? W(NAN) : totals.exponentials.sum,
          each = W(p.smoothing) / classes;
  const W negative_log = top - chosen + log(sum);
  if (threadIdx.x == 0) {
    const W smoothed = kSmooths ? each * (totals.weights * negative_log - totals.weighted_logits) : 0;
    static_cast<W*>(p.losses)[blockIdx.x] = own_weight * negative_log + smoothed;
  }
  if (!p.differentiates) return;
  const W scale = static_cast<const W*>(p.scales)[blockIdx.x];
  const W factor = scale * (own_weight + each * totals.weights) / sum, inverse_cap = 1 / cap;
  for_each_group([&](int g, const Group<Logit>& values) {
    const int place = static_cast<int>(target) - g * kGroup;
    W shares[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      shares[i] = factor * reduce::exponential<T>(widen(values[i]) - top);
      if (kSmooths) shares[i] -= scale * each * weight_of(g * kGroup + i);
    }
    if (place >= 0 && place < kGroup) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) shares[i] -= i == place ? scale * own_weight : 0;
    }
    if (kMaps && cap != 0) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        // The slope of tanh, in a form that is exactly 0 at the cap.
        const W slope = (cap - widen(values[i])) * inverse_cap * ((cap + widen(values[i])) * inverse_cap);
        shares[i] *= g * kGroup + i < classes ? slope : 0;
      }
    }
    Group<T> gradient;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) gradient[i] = narrow<T>(shares[i]);
    store_vectors(row + g * kGroup, gradient);
  });
}

}  // namespace

void run(const Plan& plan, const CrossEntropy& job, Stream stream) {
  dispatch_real(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const std::array plain{cross_entropy_kernel<T, false, false>, cross_entropy_kernel<T, true, false>};
    const std::array mapping{cross_entropy_kernel<T, false, true>, cross_entropy_kernel<T, true, true>};
    launch((job.map.is_identity() ? plain : mapping)[job.smoothing != 0], job.rows, plan.threads,
           plan.kept_groups * sizeof(Group<T>) + sizeof(Totals<T>) * kMostThreads / 32, stream,
           Params{job, plan.kept_groups, job.map.scale / job.map.cap.value_or(1), job.map.cap.value_or(0)});
  });
}

}  // namespace strided::loss
