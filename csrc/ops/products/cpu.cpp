// Executes product plans on the CPU: the blas route through ATen, and the others as plain loops.
#include <ATen/AccumulateType.h>
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "ops/products/contract.h"
#include "strided/gemm/routes/blas/plan.h"

namespace torchops {
namespace {

using namespace strided;
using namespace strided::gemm;
using Offsets = std::array<int64_t, 3>;

// kTerms, if not 0, is the length of the sum, which is then unrolled.
template <class T, int kTerms = 0, class Sum>
void run_loops(const Product& p, const ProductBackend::Tensors& tensors, Sum alpha, Sum beta) {
  const T* a = static_cast<const T*>(tensors[A].const_data_ptr());
  const T* b = static_cast<const T*>(tensors[B].const_data_ptr());
  T* c = static_cast<T*>(tensors[C].data_ptr());
  const Axis<3> m = first(p.m);
  const Axis<3> n = first(p.n);
  const Axis<3> k = first(p.k);
  const Axes<3> items = join(join(rest(p.m), rest(p.n)), p.batch);
  const Axes<3> runs = rest(p.k);
  const int64_t run_count = count(runs);

  const auto dot = [&](const T* left, const T* right) {
    Sum sum = 0;
    for (int64_t i = 0; i < (kTerms != 0 ? kTerms : k.size); ++i) {
      auto x = static_cast<Sum>(left[i * k.stride[A]]);
      auto y = static_cast<Sum>(right[i * k.stride[B]]);
      if constexpr (c10::is_complex<T>::value) {
        if (p.conj[A]) x = std::conj(x);
        if (p.conj[B]) y = std::conj(y);
      }
      sum += x * y;
    }
    return sum;
  };
  const auto matrix = [&](const Offsets& item) {
    for (int64_t i = 0; i < m.size; ++i) {
      for (int64_t j = 0; j < n.size; ++j) {
        const T* row = a + item[A] + i * m.stride[A];
        const T* column = b + item[B] + j * n.stride[B];
        Sum sum = dot(row, column);
        if (kTerms == 0 && run_count > 1) {
          for_each_offset(runs, 1, run_count, [&](const Offsets& run) { sum += dot(row + run[A], column + run[B]); });
        }
        if (alpha != Sum(1)) sum *= alpha;
        T& out = c[item[C] + i * m.stride[C] + j * n.stride[C]];
        out = static_cast<T>(beta == Sum(0) ? sum : sum + beta * static_cast<Sum>(out));
      }
    }
  };
  const int64_t grain = ceil_div(at::internal::GRAIN_SIZE, m.size * n.size * count(p.k));
  at::parallel_for(0, count(items), grain,
                   [&](int64_t begin, int64_t end) { for_each_offset(items, begin, end, matrix); });
}

void run_blas(const blas::Plan& plan, const ProductBackend::Tensors& tensors, const at::Scalar& alpha,
              const at::Scalar& beta, const at::Tensor& bias) {
  const Product& p = plan.core;
  const Axis<3> batch = first(p.batch);
  const auto view = [&](int operand, const Axes<3>& down, const Axes<3>& across, int64_t offset) {
    const Matrix matrix = as_matrix(first(down), first(across), operand);
    const int64_t sizes[] = {batch.size, count(down), count(across)};
    const int64_t ld = sizes[matrix.row_major ? 1 : 2] == 1 ? sizes[matrix.row_major ? 2 : 1] : matrix.ld;
    const int64_t strides[] = {batch.stride[operand], matrix.row_major ? ld : 1, matrix.row_major ? 1 : ld};
    const size_t skip = batch.size == 1 ? 1 : 0;
    const at::Tensor t =
        raw_view(tensors[operand], at::IntArrayRef(sizes).slice(skip), at::IntArrayRef(strides).slice(skip), offset);
    if (operand != C) t._set_conj(p.conj[operand]);
    // ATen has no product of half types into fp32 on the CPU. Only plans made for a GPU ask for one.
    return t.scalar_type() == tensors[C].scalar_type() ? t : t.to(at::kFloat);
  };
  const Axes<3> calls = join(rest(p.batch), plan.calls);
  for_each_offset(calls, 0, count(calls), [&](const Offsets& call) {
    const at::Tensor c = view(C, p.m, p.n, call[C]);
    if (bias.defined()) c.copy_(bias.flatten());
    at::Scalar keep = bias.defined() ? 1 : beta;
    for_each_offset(plan.steps, 0, count(plan.steps), [&](const Offsets& step) {
      const at::Tensor a = view(A, p.m, p.k, call[A] + step[A]);
      const at::Tensor b = view(B, p.k, p.n, call[B] + step[B]);
      batch.size == 1 ? c.addmm_(a, b, keep, alpha) : c.baddbmm_(a, b, keep, alpha);
      keep = 1;
    });
  });
}

struct Cpu final : ProductBackend {
  void multiply(const Plan& plan, const Tensors& tensors, const Scaling& epilogue) const override {
    const at::Scalar alpha = to_scalar(epilogue.alpha);
    const at::Scalar beta = to_scalar(epilogue.beta);
    if (plan.route == &blas::kRoute)
      return run_blas(static_cast<const blas::Plan&>(plan), tensors, alpha, beta, epilogue.addend);
    AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES_AND2(at::kHalf, at::kBFloat16, tensors[C].scalar_type(), "product", [&] {
      // The reference's sums may be long, so it takes fp32 in double.
      using Short = at::opmath_type<scalar_t>;
      using Long = at::acc_type<scalar_t, /*is_cuda=*/false>;
      if (plan.route == &tiny::kRoute) {
        auto loops = run_loops<scalar_t, 0, Short>;
        if constexpr (std::is_floating_point_v<scalar_t>) {
          const int64_t terms = count(plan.core.k);
          if (terms == 2) loops = run_loops<scalar_t, 2, Short>;
          if (terms == 3) loops = run_loops<scalar_t, 3, Short>;
          if (terms == 4) loops = run_loops<scalar_t, 4, Short>;
        }
        loops(plan.core, tensors, alpha.to<Short>(), beta.to<Short>());
      } else {
        run_loops<scalar_t>(plan.core, tensors, alpha.to<Long>(), beta.to<Long>());
      }
    });
  }

  void add_partials(const Plan& plan, const at::Tensor& partials, const at::Tensor& result,
                    const Scaling& epilogue) const override {
    const Axes<2>& axes = plan.packed[C]->axes;
    const at::Tensor sum = raw_view(partials.view({plan.partials, -1}).sum(0).mul_(to_scalar(epilogue.alpha)), axes, 1);
    const at::Tensor out = raw_view(result, axes, 0);
    out.copy_(epilogue.beta == 0.0 ? sum : sum.add_(out, to_scalar(epilogue.beta)));
  }
};

}  // namespace

const ProductBackend& cpu_products() {
  static const Cpu backend;
  return backend;
}

}  // namespace torchops
