// The override's rules for products.
#pragma once

#include "ops/override/rules.h"
#include "ops/products/price.h"

namespace torchops::override {

inline constexpr char kRepairs[] = "cuBLAS may get it wrong";

// Takes a product that we are estimated to win, with the gradients that are being recorded, or that needs repair.
Verdict decide_product(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend);

// Whether our microseconds are fewer than the peer's by more than the estimates' error and the cost of our call.
bool beats(double ours, double theirs, Peer peer);

// An operator that the compiled switch asks about meta tensors.
template <class Kernel>
void define_query(torch::Library& library, const char* name, const char* signature, Kernel kernel) {
  library.def((std::string(name) + signature).c_str());
  library.impl(name, torch::dispatch(c10::DispatchKey::Meta, kernel));
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

// The rule itself, for a call that stock makes this many products of. `ours` gives our microseconds.
Verdict weigh_on_gpu(const StockPrice& stock, c10::function_ref<double()> ours, int calls, at::ScalarType type,
                     Peer peer, const strided::Target& target);

// The arguments are (equation, operands, path).
Verdict decide_einsum(Arguments arguments);
void run_einsum(torch::jit::Stack& stack);

}  // namespace torchops::override
