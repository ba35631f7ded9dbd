// The public products and their public gradients.
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/matmul.h>

#include "ops/products/transformed.h"

namespace torchops {
namespace {

bool are_batches(const Tensor& x, const Tensor& y) {
  return x.dim() == 3 && y.dim() == 3 && same_sizes(x.sym_size(0), y.sym_size(0));
}

void check_batched(const char* op, const Tensor& x, const Tensor& y) {
  TORCH_CHECK(are_batches(x, y), "torchops.", op, ": x ", x.sym_sizes(), " and y ", y.sym_sizes(),
              " must be 3D tensors with the same batch size");
}

void check_matrices(const char* op, const Tensor& x, const Tensor& y) {
  TORCH_CHECK(x.dim() == 2 && y.dim() == 2, "torchops.", op, ": x ", x.sym_sizes(), " and y ", y.sym_sizes(),
              " must be matrices");
}

void check_weight(const char* op, const Tensor& weight) {
  TORCH_CHECK(weight.dim() <= 2, "torchops.", op, ": weight ", weight.sym_sizes(), " must be 1D or 2D");
}

ProductOptions linear_options(const char* op) {
  return {.op = op, .transpose_y = true, .y_name = "weight", .addend_name = "bias"};
}

struct ProductOperator : Operator {
  static constexpr Autocast autocast = Autocast::lower_precision;
  static constexpr bool reads_lazy_views = true;
};

struct ProductGrad : Operator {
  static constexpr Autograd autograd = Autograd::composite;
  static constexpr bool reads_lazy_views = true;
};

struct Matmul : ProductOperator {
  static constexpr const char* name = "matmul";
  static constexpr const char* schema =
      "(Tensor x, Tensor y, bool transpose_x=False, bool transpose_y=False) -> Tensor";
  static Tensor kernel(const Tensor& x, const Tensor& y, bool tx, bool ty) {
    return product_kernel({name, tx, ty}, x, y);
  }
  static Tensor stock(const Tensor& x, const Tensor& y, bool tx, bool ty) {
    return at::matmul(transposed_if(tx, x), transposed_if(ty, y));
  }
  static Tensor record(const Tensor& x, const Tensor& y, bool tx, bool ty) {
    return record_product({name, tx, ty}, x, y, {}, [&] { return call_below_autograd<Matmul>(x, y, tx, ty); });
  }
  static Tensor mapped(const Tensor& x, const Tensor& y, bool tx, bool ty) {
    return with_matrices({name, tx, ty}, x, y, [](const Tensor& left, const Tensor& right) {
      return call_mapped<Matmul>({2, 2}, left, right, false, false);
    });
  }
  static Tensor transformed(const Tensor& x, const Tensor& y, bool tx, bool ty) {
    return product_by_contraction({name, tx, ty}, x, y);
  }

  static Verdict verdict(CallSite& site, const Tensor& x, const Tensor& y, bool tx, bool ty) {
    return product_verdict(site, {name, tx, ty}, x, y);
  }
  static Tensor substitute(const CallSite& site, const Tensor& x, const Tensor& y, bool tx, bool ty) {
    return substitute_product(site, {name, tx, ty}, x, y);
  }
  static auto from_matmul(const Tensor& x, const Tensor& y) { return std::tuple(x, y, false, false); }
  static auto from_mm(const Tensor& x, const Tensor& y) {
    return x.dim() == 2 && y.dim() == 2 ? std::optional(from_matmul(x, y)) : std::nullopt;
  }
  // Inductor calls the `out` forms.
  static std::vector<Rule> replaces() {
    return {rule<Matmul, from_matmul>(name, "matmul", Keys::composite), rule<Matmul, from_mm>("mm", "mm", Keys::both),
            rule<Matmul, from_mm>("mm", "mm.out", Keys::cuda)};
  }
};

struct Bmm : ProductOperator {
  static constexpr const char* name = "bmm";
  static constexpr const char* schema = "(Tensor x, Tensor y) -> Tensor";
  static ProductOptions options() { return {.op = name, .is_blas_call = true}; }
  static Tensor kernel(const Tensor& x, const Tensor& y) {
    check_batched(name, x, y);
    return product_kernel(options(), x, y);
  }
  static Tensor stock(const Tensor& x, const Tensor& y) { return at::bmm(x, y); }
  static Tensor record(const Tensor& x, const Tensor& y) {
    return record_product(options(), x, y, {}, [&] { return call_below_autograd<Bmm>(x, y); });
  }
  static Tensor mapped(const Tensor& x, const Tensor& y) {
    check_batched(name, x, y);
    return torchops::matmul(x, y);
  }
  static constexpr auto transformed = mapped;

  static Verdict verdict(CallSite& site, const Tensor& x, const Tensor& y) {
    return are_batches(x, y) ? product_verdict(site, options(), x, y) : kInvalid;
  }
  static Tensor substitute(const CallSite& site, const Tensor& x, const Tensor& y) {
    return substitute_product(site, options(), x, y);
  }
  static std::vector<Rule> replaces() {
    return {rule<Bmm>(name, "bmm", Keys::both), rule<Bmm>(name, "bmm.out", Keys::cuda)};
  }
};

// addmm, and for a batch baddbmm.
template <bool kBatched>
struct Adding : ProductOperator {
  using Scalar = const at::Scalar&;
  static constexpr const char* name = kBatched ? "baddbmm" : "addmm";
  static constexpr const char* schema =
      "(Tensor input, Tensor x, Tensor y, *, Scalar beta=1, Scalar alpha=1) -> Tensor";
  static ProductOptions options(Scalar beta, Scalar alpha) {
    return {.op = name, .beta = beta, .alpha = alpha, .is_blas_call = true};
  }
  static Tensor kernel(const Tensor& input, const Tensor& x, const Tensor& y, Scalar beta, Scalar alpha) {
    (kBatched ? check_batched : check_matrices)(name, x, y);
    return product_kernel(options(beta, alpha), x, y, input);
  }
  static Tensor stock(const Tensor& input, const Tensor& x, const Tensor& y, Scalar beta, Scalar alpha) {
    return kBatched ? at::baddbmm(input, x, y, beta, alpha) : at::addmm(input, x, y, beta, alpha);
  }
  static Tensor record(const Tensor& input, const Tensor& x, const Tensor& y, Scalar beta, Scalar alpha) {
    return record_product(options(beta, alpha), x, y, input,
                          [&] { return call_below_autograd<Adding>(input, x, y, beta, alpha); });
  }
  static Tensor mapped(const Tensor& input, const Tensor& x, const Tensor& y, Scalar beta, Scalar alpha) {
    (kBatched ? check_batched : check_matrices)(name, x, y);
    return product_by_matmul(options(beta, alpha), x, y, input);
  }
  static constexpr auto transformed = mapped;

  static Verdict verdict(CallSite& site, const Tensor& input, const Tensor& x, const Tensor& y, Scalar beta,
                         Scalar alpha) {
    const bool fit = kBatched ? are_batches(x, y) : x.dim() == 2;
    return fit ? product_verdict(site, options(beta, alpha), x, y, input) : kInvalid;
  }
  static Tensor substitute(const CallSite& site, const Tensor& input, const Tensor& x, const Tensor& y, Scalar beta,
                           Scalar alpha) {
    return substitute_product(site, options(beta, alpha), x, y, input);
  }
  template <int kRank>
  static auto with_y_of(const Tensor& input, const Tensor& x, const Tensor& y, Scalar beta, Scalar alpha) {
    return y.dim() == kRank ? std::optional(std::tie(input, x, y, beta, alpha)) : std::nullopt;
  }
  // mv comes to addmv_.
  static std::vector<Rule> replaces() {
    const auto matrices = rule<Adding, with_y_of<kBatched ? 3 : 2>>;
    std::vector all{matrices(name, name, Keys::both),
                    matrices(name, kBatched ? "baddbmm.out" : "addmm.out", Keys::cuda),
                    matrices(name, kBatched ? "baddbmm_" : "addmm_", Keys::cuda)};
    if constexpr (!kBatched) {
      for (const char* overload : {"addmv", "addmv_"})
        all.push_back(rule<Adding, with_y_of<1>>(name, overload, Keys::cuda));
    }
    return all;
  }
};

struct Linear : ProductOperator {
  static constexpr const char* name = "linear";
  static constexpr const char* schema = "(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor";
  static Tensor kernel(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
    check_weight(name, weight);
    return product_kernel(linear_options(name), x, weight, bias);
  }
  static Tensor stock(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
    return at::linear(x, weight, bias);
  }
  static Tensor record(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
    return record_product(linear_options(name), x, weight, bias,
                          [&] { return call_below_autograd<Linear>(x, weight, bias); });
  }
  static Tensor transformed(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
    check_weight(name, weight);
    return product_by_matmul(linear_options(name), x, weight, bias);
  }
  static Tensor mapped(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
    const auto is_mapped = [mapping = mapping_of(x, weight, bias)](const Tensor& t) { return mapping.maps(t); };
    if (any_tensor(is_mapped, weight, bias) || (bias && bias->dim() >= weight.dim()))
      return transformed(x, weight, bias);
    return call_mapped<Linear>({1, kShared, kShared}, x, weight, bias);
  }

  static Verdict verdict(CallSite& site, const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
    if (weight.dim() > 2) return kInvalid;
    // Torch adds other biases by rules that depend on the operands' layouts.
    if (bias && (bias->dim() != 1 || weight.dim() != 2)) return declined("the bias is not a row");
    return product_verdict(site, linear_options(name), x, weight, bias);
  }
  static Tensor substitute(const CallSite& site, const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
    return substitute_product(site, linear_options(name), x, weight, bias);
  }
  static std::vector<Rule> replaces() { return {rule<Linear>(name, "linear", Keys::composite)}; }
};

struct MatmulGrad : ProductGrad {
  static constexpr const char* name = "matmul_grad";
  static constexpr const char* schema =
      "(Tensor x, Tensor y, Tensor out_grad, bool transpose_x=False, bool transpose_y=False, "
      "bool[2] output_mask=[True, True]) -> (Tensor, Tensor)";
  static Pair kernel(const Tensor& x, const Tensor& y, const Tensor& out_grad, bool tx, bool ty,
                     std::array<bool, 2> mask) {
    const auto grads = product_gradients({name, tx, ty}, x, y, {}, out_grad, {mask[0], mask[1], false});
    return {grads[0], grads[1]};
  }
};

struct BmmGrad : ProductGrad {
  static constexpr const char* name = "bmm_grad";
  static constexpr const char* schema =
      "(Tensor x, Tensor y, Tensor out_grad, bool[2] output_mask=[True, True]) -> (Tensor, Tensor)";
  static Pair kernel(const Tensor& x, const Tensor& y, const Tensor& out_grad, std::array<bool, 2> mask) {
    check_batched(name, x, y);
    const auto grads = product_gradients({name}, x, y, {}, out_grad, {mask[0], mask[1], false});
    return {grads[0], grads[1]};
  }
};

template <bool kBatched>
struct AddingGrad : ProductGrad {
  static constexpr const char* name = kBatched ? "baddbmm_grad" : "addmm_grad";
  static constexpr const char* schema =
      "(Tensor input, Tensor x, Tensor y, Tensor out_grad, bool[3] output_mask=[True, True, True], "
      "*, Scalar beta=1, Scalar alpha=1) -> (Tensor, Tensor, Tensor)";
  static Triple kernel(const Tensor& input, const Tensor& x, const Tensor& y, const Tensor& out_grad,
                       std::array<bool, 3> mask, const at::Scalar& beta, const at::Scalar& alpha) {
    (kBatched ? check_batched : check_matrices)(name, x, y);
    const auto grads = product_gradients({.op = name, .beta = beta, .alpha = alpha}, x, y, input, out_grad,
                                         {mask[1], mask[2], mask[0]});
    return {grads[2], grads[0], grads[1]};
  }
};

struct LinearGrad : ProductGrad {
  static constexpr const char* name = "linear_grad";
  static constexpr const char* schema =
      "(Tensor x, Tensor weight, Tensor? bias, Tensor out_grad, bool[3] output_mask=[True, True, True]) -> "
      "(Tensor, Tensor, Tensor)";
  static Triple kernel(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, const Tensor& out_grad,
                       std::array<bool, 3> mask) {
    check_weight(name, weight);
    const auto grads = product_gradients(linear_options(name), x, weight, bias, out_grad, mask);
    return {grads[0], grads[1], grads[2]};
  }
};

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  return call<Linear>(x, weight, bias);
}

Tensor matmul(const Tensor& x, const Tensor& y, bool transpose_x, bool transpose_y) {
  // As torch.func hands a call to its next transform, it switches autocast on again. That would undo FullPrecision.
  if (is_torch_func_active() && at::NoTF32Guard::should_disable_tf32())
    return product_by_contraction({Matmul::name, transpose_x, transpose_y}, x, y);
  return call<Matmul>(x, y, transpose_x, transpose_y);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<Matmul, Bmm, Adding<false>, Adding<true>, Linear>(library);
  define<MatmulGrad, BmmGrad, AddingGrad<false>, AddingGrad<true>, LinearGrad>(library);
}

}  // namespace torchops
