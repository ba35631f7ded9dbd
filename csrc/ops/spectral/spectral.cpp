#include "ops/spectral/spectral.h"

#include <ATen/ops/diag_embed.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/real.h>
#include <ATen/ops/where.h>

#include "strided/linalg/small/algebra/spectrum.h"

namespace torchops {

Tensor status_for(const Tensor& a) { return a.is_meta() || is_being_captured(a) ? Tensor() : info_for(a); }

void check_status(const Tensor& status, const Tensor& a, const char* name,
                  c10::function_ref<void(const Tensor&)> stock) {
  if (!status.defined() || !status.any().item<bool>()) return;
  check_info(status.eq(small::kDiverged).to(at::kInt), name);
  if (a.dim() == 2) return stock(a);
  constexpr int64_t kMostTried = 32;
  // Torch's libraries treat a batch otherwise than one matrix.
  const Tensor failed = status.flatten().nonzero().flatten().slice(0, 0, kMostTried).repeat(status.numel() > 1 ? 2 : 1);
  try {
    stock(a.flatten(0, -3).index_select(0, failed));
  } catch (const c10::LinAlgError& error) {
    // Its message numbers the matrices that it was given.
    const std::string label = "(Batch element ";
    std::string message = error.msg();
    if (const size_t found = message.find(label); found != std::string::npos) {
      size_t digits = 0;
      const int64_t tried = std::stoll(message.substr(found + label.size()), &digits);
      message.replace(found + label.size(), digits, std::to_string(failed[tried].item<int64_t>()));
    }
    TORCH_CHECK_LINALG(false, message);
  }
}

void check_phases(const Tensor& depends, const char* op, const char* vectors) {
  if (!depends.defined() || !is_plain(depends) || depends.is_meta() || is_being_captured(depends)) return;
  TORCH_CHECK(!depends.any().item<bool>(), "torchops.", op, ": The ", vectors,
              " in the complex case are specified up to multiplication by e^{i phi}. The specified loss function "
              "depends on that phase, so it is ill-defined.");
}

void check_given(const char* op, const char* name, const OptionalTensor& t, const at::TensorOptions& like,
                 Sizes sizes) {
  if (!t) return;
  TORCH_CHECK(t->dtype() == like.dtype() && t->device() == like.device(), "torchops.", op, ": ", name, " must be ",
              like.dtype(), " on ", like.device(), ", but it is ", t->dtype(), " on ", t->device());
  check_sizes(op, name, *t, "the decomposition's", sizes);
}

Tensor gaps_between(const Tensor& values) {
  const Tensor diagonal = at::eye_symint(values.sym_size(-1), values.options().dtype(at::kBool));
  return at::where(diagonal, 1, values.unsqueeze(-2) - values.unsqueeze(-1));
}

Tensor eigen_gradient(const char* op, const Tensor& values, const Tensor& vectors, const OptionalTensor& values_grad,
                      const OptionalTensor& vectors_grad, bool hermitian) {
  const FullPrecision guard;
  const Tensor rows = vectors.mH();
  Tensor right = values_grad ? values_grad->unsqueeze(-1) * rows : rows * 0;
  if (vectors_grad) {
    Tensor inner = torchops::matmul(rows, *vectors_grad);
    const Tensor along = inner.diagonal(0, -2, -1);
    if (along.is_complex()) check_phases(at::imag(along).abs() > small::kPhaseTolerance, op, "eigenvectors");
    inner = hermitian ? (inner - inner.mH()) * 0.5
                      : inner - torchops::matmul(rows, vectors * at::real(along).unsqueeze(-2));
    right = right + torchops::matmul(inner / gaps_between(values.conj()), rows);
  }
  return hermitian ? torchops::matmul(vectors, right) : solution_of(rows, right);
}

Pair eigen_tangents(const char* op, const Pair& results, const Tensor& tangent, bool hermitian) {
  const auto& [values, vectors] = results;
  TORCH_CHECK(vectors.dim() > 1, "torchops.", op, ": the tangent needs the vectors, but compute_v was False");
  const FullPrecision guard;
  const Tensor moved = torchops::matmul(tangent.to(vectors.scalar_type()), vectors);
  const Tensor inner = hermitian ? torchops::matmul(vectors.mH(), moved) : solution_of(vectors, moved);
  const Tensor diagonal = inner.diagonal(0, -2, -1);
  const Tensor turned = torchops::matmul(vectors, (inner - at::diag_embed(diagonal)) / gaps_between(values));
  if (hermitian) return {at::real(diagonal), turned};
  // The vectors keep their length.
  return {diagonal, turned - vectors * at::real(vectors.conj() * turned).sum(-2, /*keepdim=*/true)};
}

Verdict spectral_verdict(const CallSite& site, const Tensor& a, const small::Routine& routine, Answer answer,
                         int64_t most_alone) {
  if (a.dim() < 2 || a.numel() == 0) return kInvalid;
  // If the switch moved between a forward and its repetition, the saved vectors would not match their gradient.
  if (answer == Answer::one_of_many && site.peer == Peer::eager && may_be_recomputed())
    return declined("a checkpoint may compute it again, with other signs");
  constexpr int64_t kSeveral = 4;
  const Tensor wide = is_tall(a) ? meta_twin(a).mT() : a;
  if (std::min(a.size(-2), a.size(-1)) > most_alone && a.numel() < kSeveral * a.size(-2) * a.size(-1))
    return has_small_kernel(site, routine, wide) ? beyond_limit("at this size the switch needs four matrices or more")
                                                 : kNoKernel;
  return decomposition_verdict(site, wide, routine);
}

}  // namespace torchops
