// What a product and its gradients would cost in torch's hands and in ours, by the planner's estimates.
#pragma once

#include "ops/products/product.h"

namespace torchops {

// Who would run the product otherwise. Inductor fuses the copies round a BLAS call into their neighbours.
enum class Peer : uint8_t { eager, inductor };

// Both take operands that have been checked and are not empty. The gradients are those of the operands that are marked.
struct Job {
  Matrices left, right;
  bool wants_dx, wants_dy;
  Tensor addend{};
  bool wants_addend = false;
};

struct StockPrice {
  double microseconds = 0;
  bool copies = false;      // an operand, the result or a gradient is copied
  bool expands = false;     // a broadcast operand is given to BLAS, and differentiated, once for each item
  bool has_vector = false;  // the forward is a matrix times a vector
  bool batched = false;
  bool large = true, aligned = true;  // of every call
  bool faulty = false;                // cuBLAS may get a call wrong
};

StockPrice price_stock(const Job& job, Peer peer, const strided::Target& target);

// An operand of einsum, as the groups of axes that torch merges for bmm. Each goes from its innermost axis outwards.
struct Grouped {
  const Tensor& tensor;
  strided::Axes<1> batch, rows, columns;
  bool wants_gradient;
};

// Adds one of an einsum's products to a price.
void add_stock_price(StockPrice& price, const Grouped& x, const Grouped& y, Peer peer, const strided::Target& target);

// Infinite if a product has only the reference route.
double price_ours(const Job& job, const Form& form, const strided::Target& target);

}  // namespace torchops
