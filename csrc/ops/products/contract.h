// Runs one strided product on tensors: describes it, plans it, and executes the plan.
#pragma once

#include "ops/runtime/schedule.h"
#include "ops/support/tensors.h"
#include "strided/gemm/fused/plan.h"
#include "strided/gemm/schedule.h"

namespace torchops {

// A tensor seen as [batch..., rows, columns]. A vector lacks one of the last two, and an operand of einsum both.
struct Matrices {
  static constexpr int64_t kAbsent = -1;

  const at::Tensor& tensor;
  const char* name;
  int64_t row_dim, column_dim;
  bool conj = false;

  static Matrices of(const at::Tensor& t, const char* name) { return {t, name, t.dim() - 2, t.dim() - 1}; }
  Matrices transposed(bool yes = true) const { return yes ? Matrices{tensor, name, column_dim, row_dim, conj} : *this; }
  Matrices adjoint() const { return {tensor, name, column_dim, row_dim, !conj}; }
  int64_t batch_rank() const { return tensor.dim() - (row_dim == kAbsent ? 0 : 1) - (column_dim == kAbsent ? 0 : 1); }
};

// Adds one operand's view of an axis. An operand that lacks the axis, or has it at size 1, stays where it is.
template <int N>
void attach(strided::Axis<N>& axis, int operand, const at::Tensor& t, int64_t dim) {
  if (dim < 0 || t.size(dim) == 1) return;
  axis.size = t.size(dim);
  axis.stride[operand] = t.stride(dim);
}

struct Scaling {
  std::complex<double> alpha = 1;
  std::complex<double> beta = 0;
  at::Tensor addend;  // broadcastable to the result, or the result itself; not read if beta is 0
};

// c = alpha * a b + beta * addend, summed over the batch axes that c broadcasts along. If a and b are in a half type, c
// may be in fp32.
struct Multiplication {
  Matrices a, b, c;
  Scaling scaling{};
  bool exact = false;  // TF32 is forbidden

  // Whether torch's own call would round to TF32 once that is allowed, and this one may.
  bool may_take_tf32() const;
};

// One product, or the two gradients of one: g y^H and then x^H g, which can share a packed copy of g.
using Multiplications = c10::ArrayRef<Multiplication>;

// Goes in chunks, or by a route that copies less, if the scratch would otherwise pass the budget.
void contract(Multiplications products);
inline void contract(const Matrices& a, const Matrices& b, const Matrices& c, const Scaling& scaling) {
  contract(Multiplication{a, b, c, scaling});
}

// The microseconds that keeping to the budget adds to the estimates of `plan_of`.
double price_chunks(Multiplications products, const strided::Target& target);

// The plans for products that are done whole, or for one chunk of them. The tensors may be meta tensors.
class PlannedProducts {
 public:
  // A plan keeps its scratch within the limit if any route can.
  PlannedProducts(Multiplications products, const strided::Target& target, int64_t scratch_limit = INT64_MAX);

  void run() const;

  double microseconds = 0;
  int64_t scratch_bytes = 0;  // at the peak

 private:
  Multiplications products_;
  std::array<std::shared_ptr<const strided::gemm::Schedule>, 2> schedules_;  // null where there is nothing to sum
};

// The incoming gradient of x y, the operands, and their gradients, in the order of strided::gemm::fused.
using Backward = std::array<Matrices, 5>;

// The products for whichever of dx and dy are defined.
std::vector<Multiplication> separately(const Backward& matrices, std::complex<double> alpha = 1);

// Writes both gradients times alpha in one launch, and with them g's sum over its rows if `dbias` is defined and the
// kernel can. Does nothing where separate products are as fast.
enum class Written : uint8_t { nothing, operands, operands_and_bias };
Written contract_fused(const Backward& matrices, const at::Tensor& dbias, std::complex<double> alpha);

strided::gemm::Product describe_product(const Matrices& a, const Matrices& b, const Matrices& c,
                                        const Scaling& scaling);

// The plan for a product that is done whole and alone.
strided::gemm::Route::Chosen plan_of(const Multiplication& product, const strided::Target& target);

strided::gemm::fused::Gradients describe_gradients(const Backward& matrices, bool has_bias);

// The steps of a schedule that differ by device. The tensors are those of the plan's core.
struct ProductBackend {
  using Plan = strided::gemm::Plan;
  using Tensors = std::array<at::Tensor, 3>;

  virtual ~ProductBackend() = default;
  // The epilogue has an addend if the core's is dense or a row. With a row, beta is 0.
  virtual void multiply(const Plan& plan, const Tensors& tensors, const Scaling& epilogue) const = 0;
  virtual void add_partials(const Plan& plan, const at::Tensor& partials, const at::Tensor& result,
                            const Scaling& epilogue) const = 0;
};

const ProductBackend& cpu_products();
const ProductBackend& cuda_products();

inline std::complex<double> to_complex(const at::Scalar& value) {
  return std::complex<double>(value.toComplexDouble());
}

// A real Scalar if the value is real, since ATen refuses a complex one for real tensors.
inline at::Scalar to_scalar(std::complex<double> value) {
  return value.imag() == 0 ? at::Scalar(value.real()) : at::Scalar(c10::complex<double>(value));
}

}  // namespace torchops
