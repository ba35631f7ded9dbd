// What the routes' planners share as they try the ways to present a product.
#pragma once

#include "strided/gemm/routes.h"

namespace strided::gemm {

// How many of a group's axes a planner tries as the matrix's own.
inline size_t choices(const Axes<3>& group) { return std::clamp<size_t>(group.size(), 1, kMaxRank); }

// Calls `visit` with each choice of an M, an N and a K axis.
template <class Visit>
void for_each_choice(const Product& p, Visit visit) {
  for (size_t m = 0; m < choices(p.m); ++m) {
    for (size_t n = 0; n < choices(p.n); ++n) {
      for (size_t k = 0; k < choices(p.k); ++k) visit(m, n, k);
    }
  }
}

inline void lead_with(Axes<3>& group, size_t index) {
  if (index > 0) std::swap(group[0], group[index]);
}

// Calls `visit` with the product led by each choice of an M, an N and a K axis.
template <class Visit>
void for_each_order(const Product& product, Visit visit) {
  for_each_choice(product, [&](size_t m, size_t n, size_t k) {
    Product p = product;
    lead_with(p.m, m);
    lead_with(p.n, n);
    lead_with(p.k, k);
    visit(p);
  });
}

// Makes axis `index` the group's only one, and returns the others.
inline Axes<3> keep_only(Axes<3>& group, size_t index) {
  Axes<3> others = group;
  if (group.empty()) return others;
  group = {others[index]};
  std::copy(others.begin() + index + 1, others.end(), others.begin() + index);
  others.resize(others.size() - 1);
  return others;
}

// These M and N axes form the matrices, and the others join the batch. This K axis leads the sum.
inline Product as_matrices(Product p, size_t m, size_t n, size_t k) {
  p.batch = collapse(join(join(p.batch, keep_only(p.m, m)), keep_only(p.n, n)), C);
  lead_with(p.k, k);
  return p;
}

// Whether an operand can be moved `width` elements at a time along the first of these axes.
inline bool takes_vectors(const Product& p, const Axes<3>& along, const Axes<3>& across, int operand, int width) {
  int64_t steps = first(along).size;
  for (const auto& axis : join(join(rest(along), across), p.batch)) steps |= axis.stride[operand];
  return first(along).stride[operand] == 1 && steps % width == 0 && p.alignment[operand] >= width * size_of(p.dtype);
}

// The part of a nest of runs that its first threads cover.
inline Axes<3> covered_by(int64_t threads, const Axes<4>& starts) {
  Axes<3> part = project(starts, A, B, C);
  for (auto& axis : part) {
    const int64_t whole = std::exchange(axis.size, std::min(axis.size, threads));
    threads = ceil_div(threads, whole);
  }
  return part;
}

// Our epilogues find a bias by the offset of the result's column.
inline bool has_unit_columns(const Product& p) { return p.n.size() == 1 && p.n[0].stride[C] == 1; }

// Starts a plan for a kernel that adds no bias, and needs N to be nearer to contiguous in the result than M is.
template <class Own>
Own writing_along_n(Product product) {
  Own plan;
  product.demote_bias();
  plan.transposed = least_stride(product.m, C) < least_stride(product.n, C);
  if (plan.transposed) product.transpose();
  plan.core = std::move(product);
  return plan;
}

// The same for a kernel of single matrices. It keeps the M and N axes that lie innermost in the result, with the longer
// as M, and the others join the batch.
template <class Own>
Own with_single_matrix(Product product) {
  Own plan;
  product.demote_bias();
  for (Axes<3>* group : {&product.m, &product.n}) {
    product.batch = join(product.batch, rest(*group));
    group->resize(std::min<size_t>(group->size(), 1));
  }
  product.batch = collapse(std::move(product.batch), C);
  plan.transposed = count(product.n) > count(product.m);
  if (plan.transposed) product.transpose();
  plan.core = std::move(product);
  return plan;
}

// Gives an operand dense strides, along these groups from the first outwards. Returns its axes with both the old
// strides and the new.
template <int N>
Axes<2> make_dense(std::initializer_list<Axes<N>*> groups, int operand) {
  Axes<2> both;
  int64_t elements = 1;
  for (Axes<N>* group : groups) {
    for (auto& axis : *group) {
      both.push_back({axis.size, {axis.stride[operand], elements}});
      axis.stride[operand] = elements;
      elements *= axis.size;
    }
  }
  return collapse(std::move(both), 0);
}

// What a configuration has to come under to be worth estimating in full.
template <class Own>
double least_so_far(const Request& request, const std::optional<Own>& best) {
  return best ? std::min(best->microseconds, request.to_beat) : request.to_beat;
}

// Sends the plan's result through `parts` partial sums, each dense. Returns the elements in one.
inline int64_t use_partials(Plan& plan, int64_t parts) {
  Product& p = plan.core;
  plan.packed[C] = Packing{make_dense({&p.n, &p.m, &p.batch}, C), p.outputs(), {}};
  plan.partials = parts;
  p.demote_bias();
  return p.outputs();
}

// The scratch that a product's partial sums may take.
inline int64_t partial_bytes(int64_t batch, int64_t m, int64_t n, int64_t k, Dtype dtype) {
  const auto elements =
      static_cast<double>(batch) * (static_cast<double>(m + n) * static_cast<double>(k) + static_cast<double>(m * n));
  const double share = elements * static_cast<double>(size_of(dtype)) / kScratchDivisor;
  return static_cast<int64_t>(std::clamp<double>(share, kScratchFloorBytes, kPartialBytes));
}

// How many partial sums there is room for, beside the plan's copies.
inline int64_t most_partials(const Plan& plan) {
  const Product& p = plan.core;
  const int64_t room = std::min(partial_bytes(count(p.batch), count(p.m), count(p.n), count(p.k), p.dtype),
                                p.scratch_limit - plan.scratch_bytes());
  return std::max<int64_t>(1, room / (p.outputs() * size_of(accumulator(p.dtype))));
}

// Splits a sum so that each tile gives work to up to `workers`, which take at least `least` k-tiles each. Returns the
// k-tiles in a split.
inline int64_t split_k(Plan& plan, int64_t k_tiles, int64_t workers, int64_t least = 8) {
  const int64_t each =
      ceil_div(k_tiles, std::max<int64_t>(1, std::min({workers, k_tiles / least, most_partials(plan)})));
  if (each < k_tiles) use_partials(plan, ceil_div(k_tiles, each));
  return each;
}

}  // namespace strided::gemm
