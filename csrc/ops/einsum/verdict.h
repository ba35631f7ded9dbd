// The switch's verdict on an einsum, and what it runs in the place of one.
#pragma once

#include "ops/einsum/pairs.h"

namespace torchops {

// Follows an einsum's steps without computing them, and prices its products in the peer's hands. The other steps cost
// both sides the same.
class Pricing : public Steps {
 public:
  Pricing(CallSite& site, at::TensorList operands);

  Tensor sum(const Tensor& t, at::IntArrayRef dims) override;
  Tensor multiply(const Tensor& x, const Tensor& y) override;
  Tensor contract(const Factors& factors) override;

  // Our own steps for the same products.
  void issue_ours() const;

  StockPrice stock;
  int64_t bytes = 0;  // of the largest product's operands and result

 private:
  bool wants(const Tensor& t) const;
  Tensor made_of(const Tensor& result, const Tensor& x, const Tensor& y);

  CallSite& site_;
  at::TensorList operands_;
  std::vector<Tensor> differentiated_;
  std::vector<std::function<void()>> ours_;
};

Verdict einsum_verdict(CallSite& site, std::string_view equation, at::TensorList operands,
                       at::OptionalIntArrayRef path);
Tensor substitute_einsum(std::string_view equation, at::TensorList operands, at::OptionalIntArrayRef path);

}  // namespace torchops
