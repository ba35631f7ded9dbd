// Both gradients of a product as one problem, so that one pass over the incoming gradient can give them all.
#pragma once

#include <complex>

#include "strided/gemm/plan.h"

namespace strided::gemm::joint {

// Positions in an axis's strides.
constexpr int G = 0;
constexpr int X = 1;
constexpr int Y = 2;
constexpr int DX = 3;
constexpr int DY = 4;

// For the real types:
// DX[batch, m, k] = alpha * sum over n of G[batch, m, n] * Y[batch, k, n]
// DY[batch, k, n] = alpha * sum over m of X[batch, m, k] * G[batch, m, n]
// and, if `has_bias`, the dense bias gradient: the sum over m of G[m, n].
struct Gradients {
  Dtype dtype = Dtype::f32;
  Axes<5> batch, m, n, k;
  std::array<int, 5> alignment{};  // of each first element, in bytes
  bool has_bias = false;

  // The gradients of the transposed product, in which X and Y have changed places.
  void transpose() {
    std::swap(m, n);
    for (const auto& [a, b] : {std::pair(X, Y), std::pair(DX, DY)}) {
      std::swap(alignment[a], alignment[b]);
      for (Axes<5>* group : {&batch, &m, &n, &k}) {
        for (auto& axis : *group) std::swap(axis.stride[a], axis.stride[b]);
      }
    }
  }
};

struct Buffers {
  std::array<void*, 5> data{};
  void* dbias = nullptr;
  std::complex<double> alpha = 1;
};

// Y stays in shared memory while the rows of G and X pass by.
struct Plan {
  Route route = Route::wgmma;  // or tiny
  Gradients core;
  bool transposed = false;

  // If the rows are split into stretches, each leaves a dense partial DY, and bias gradient, in the accumulator type.
  int64_t stretches = 1;
  Axes<2> unpacking;  // DY's own strides, and those of a partial one

  // tiny: a block takes a stretch, and stages `items` matrices of it at a time, or `rows` rows of one.
  // wgmma: `items` blocks take the stretches in turn.
  int items = 1, rows = 1;

  double microseconds = 0;  // an estimate, to set against those of two separate products
};

// Nothing if no kernel takes the problem. There must be at least one element in G and one term.
std::optional<Plan> plan(Gradients gradients, const Target& target);

// The scratch that the partial sums take, in elements: DY's, then the bias gradient's.
inline std::array<int64_t, 2> partial_elements(const Plan& plan) {
  if (plan.stretches == 1) return {};
  return {plan.stretches * count(plan.unpacking), plan.core.has_bias ? plan.stretches * count(plan.core.n) : 0};
}

Summary summarize(const Plan& plan);

constexpr int kTinyThreads = 128;

// The most blocks of DY whose sums fit in a warpgroup's registers.
constexpr int kMostBlocks = 4;

// How the wgmma kernel cuts the problem, and what it keeps in shared memory.
struct Layout {
  Layout(const Gradients& core, int64_t stretches);

  std::array<hopper::Side, 5> sides;
  int64_t m_run, steps;
  int n_blocks, k_blocks;
  int y_buffers = 0;  // as many as there are stretches among the steps in flight
  hopper::Memory memory;
};

}  // namespace strided::gemm::joint
