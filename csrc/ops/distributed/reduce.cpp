// A differentiable reduction to one rank, over the user's own process group.
#include <ATen/OpMathType.h>

#include "ops/distributed/group.h"
#include "ops/distributed/keys.h"
#include "ops/reductions/records.h"

namespace torchops {
namespace {

using c10d::ReduceOp;

enum class Combiner : uint8_t { sum, avg, max, min, prod };

// Everything that can be checked without the group, which a traced call does not have.
Combiner checked_combiner(const char* op, std::string_view name, const char* argument, const Tensor& t) {
  constexpr std::string_view kNames[] = {"sum", "avg", "max", "min", "prod"};
  const auto* found = std::find(std::begin(kNames), std::end(kNames), name);
  TORCH_CHECK_VALUE(found != std::end(kNames), "torchops.", op, ": op must be sum, avg, max, min or prod, but got '",
                    name, "'");
  const auto combiner = static_cast<Combiner>(found - std::begin(kNames));
  constexpr at::ScalarType kTypes[] = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kChar,
                                       at::kByte, at::kInt,      at::kLong,  at::kBool};
  TORCH_CHECK(std::count(std::begin(kTypes), std::end(kTypes), t.scalar_type()) != 0, "torchops.", op, ": ", argument,
              " must be float16, bfloat16, float32, float64, int8, uint8, int32, int64 or bool, but it is ",
              t.scalar_type());
  TORCH_CHECK(combiner != Combiner::avg || t.scalar_type() != at::kBool, "torchops.", op, ": bool has no avg");
  TORCH_SYM_CHECK(t.sym_numel().sym_ne(0), "torchops.", op, ": ", argument, " ", t.sym_sizes(), " is empty");
  return combiner;
}

Tensor fresh(const Tensor& t, at::ScalarType type) { return at::empty(t.sizes(), t.options().dtype(type)).copy_(t); }

// The maximum or minimum over ranks, NaN if any rank has one. Both back ends can drop a NaN from a floating
// maximum, so the values travel as integers. A rank that does not get the result gets zeros.
Tensor floating_extremum(const Tensor& x, Combiner combiner, const Group& group, bool everywhere) {
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  const Tensor values = at::empty(x.sizes(), x.options().dtype(wide));
  flip_keys(wide == x.scalar_type() && x.is_contiguous() ? x : values.copy_(x), values,
            combiner == Combiner::max ? 1 : -1);
  const Tensor keys = values.view(wide == at::kFloat ? at::kInt : at::kLong);
  const auto op = combiner == Combiner::max ? ReduceOp::MAX : ReduceOp::MIN;
  everywhere ? group.all_reduce(keys, op) : group.reduce(keys, op);
  everywhere || group.is_root() ? flip_keys(values, values, 0) : void(values.zero_());
  return values.to(x.scalar_type());
}

Tensor reduce_to_root(const Tensor& x, Combiner combiner, const Group& group) {
  const at::ScalarType type = x.scalar_type();
  const bool is_extremum = combiner == Combiner::max || combiner == Combiner::min;
  if (is_extremum && x.is_floating_point()) return floating_extremum(x, combiner, group, /*everywhere=*/false);

  constexpr ReduceOp::RedOpType kOps[] = {ReduceOp::SUM, ReduceOp::SUM, ReduceOp::MAX, ReduceOp::MIN,
                                          ReduceOp::PRODUCT};
  ReduceOp::RedOpType op = kOps[static_cast<int>(combiner)];
  at::ScalarType wire = type;
  if (type == at::kBool) {
    op = combiner == Combiner::sum || combiner == Combiner::max ? ReduceOp::MAX : ReduceOp::MIN;
    wire = at::kByte;
  } else if (combiner == Combiner::avg) {
    wire = x.is_floating_point() ? at::toOpMathType(type) : at::kLong;
  } else if (group.size() > 2) {
    // Between two ranks a half type is rounded only once anyway.
    wire = at::toOpMathType(type);
  }

  const bool sends_x = !group.is_root() && wire == type && x.is_contiguous() && group.writes_only_the_root(x);
  const Tensor buffer = sends_x ? x : fresh(x, wire);
  group.reduce(buffer, op);
  if (!group.is_root()) return sends_x || wire != type ? at::zeros(x.sizes(), x.options()) : buffer.zero_();
  if (combiner == Combiner::avg)
    buffer.div_(group.size(), x.is_floating_point() ? std::nullopt : std::optional<std::string_view>("trunc"));
  return buffer.to(type);
}

// Two collectives: one for the result, and one for the number of ties together with the root's gradient. Within a
// rank it is the rule of torchops' own max, over an axis of length one.
Tensor extremum_gradient(const Tensor& x, const Tensor& g, Combiner combiner, const Group& group) {
  const Tensor out = floating_extremum(x, combiner, group, /*everywhere=*/true);
  const Tensor column = x.reshape({-1, 1});
  const Dims last("reduce_grad", {1}, column.sym_sizes(), /*keepdim=*/false);
  const auto where_tied = [&](const Tensor& value) {
    return selective_gradient(Selective::max, column, out.view(-1), value.to(x.scalar_type()), last).view(-1);
  };
  const Tensor both = at::zeros({2, x.numel()}, x.options().dtype(at::toOpMathType(x.scalar_type())));
  both[0].copy_(where_tied(at::ones({}, x.options()).expand(x.numel())));
  if (group.is_root()) both[1].view(g.sizes()).copy_(g);
  group.all_reduce(both, ReduceOp::SUM);
  return where_tied(both[1].div(both[0])).view(x.sizes());
}

// A number as a mantissa near 1 and three counts: its power of two, and whether it is zero or infinite. A NaN is both.
// Products of these stay in range, and a factor can be taken out of one again.
struct Factored {
  Tensor mantissa, counts;

  static Factored of(const Tensor& t) {
    const Tensor value = fresh(t, at::kDouble);
    const Tensor nan = value.isnan();
    const Tensor zero = value.eq(0).logical_or_(nan);
    const Tensor infinite = value.isinf().logical_or_(nan);
    const Tensor regular = at::where(zero.logical_or(infinite), at::ones_like(value).copysign_(value), value);
    const auto [fraction, exponent] = regular.frexp();
    const Tensor small = fraction.abs().lt(M_SQRT1_2);
    return {at::where(small, fraction.mul(2), fraction),
            at::stack({exponent.sub(small.to(at::kInt)), zero.to(at::kInt), infinite.to(at::kInt)})};
  }

  Tensor value() const {
    const auto [fraction, exponent] = mantissa.frexp();
    const Tensor zero = counts[1].gt(0);
    const Tensor infinite = counts[2].gt(0);
    // In two steps, because the power alone may be out of range where the value is not.
    const Tensor power =
        counts[0].add(exponent).clamp_(-2000, 2000).masked_fill_(zero.logical_or(infinite), 0).to(at::kDouble);
    const Tensor half = power.div(2).floor_();
    Tensor result = fraction.mul(half.exp2()).mul_(power.sub(half).exp2());
    result = at::where(zero, result.mul(0), result);
    return at::where(infinite, result.mul(INFINITY), result);
  }
};

// Two collectives form the product of every rank's value and the root's gradient. Each rank then takes out its own.
Tensor product_gradient(const Tensor& x, const Tensor& g, const Group& group) {
  const Factored own = Factored::of(x);
  const Factored extra = Factored::of(group.is_root() ? g : at::ones_like(g));
  const Factored all{own.mantissa.mul(extra.mantissa), own.counts.add(extra.counts)};
  group.all_reduce(all.mantissa, ReduceOp::PRODUCT);
  group.all_reduce(all.counts, ReduceOp::SUM);
  return Factored{all.mantissa.div(own.mantissa), all.counts.sub(own.counts)}.value().to(x.scalar_type());
}

[[noreturn]] Tensor refuse_transforms() {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, "torchops.reduce takes plain strided tensors, and does not support torch.func or forward-mode AD");
}

bool is_linear(std::string_view op) { return op == "sum" || op == "avg"; }

struct Reduce : Operator, Collective {
  static constexpr const char* name = "reduce";
  static constexpr const char* schema = "(Tensor x, int root, str op, str group_name) -> Tensor";
  static Tensor kernel(const Tensor& x, int64_t root, std::string_view op, std::string_view group_name) {
    const Combiner combiner = checked_combiner(name, op, "x", x);
    if (x.is_meta()) return at::empty_symint(x.sym_sizes(), x.options());
    return reduce_to_root(x, combiner, Group(name, group_name, root));
  }
  static Tensor stock(const Tensor& /*x*/, int64_t /*root*/, std::string_view /*op*/, std::string_view /*group*/) {
    refuse_transforms();
  }
  static auto saved(const Tensor& /*out*/, const Tensor& x, int64_t root, std::string_view op, std::string_view group) {
    return std::tuple(only_if(!is_linear(op), x), geometry_of(x), root, std::string(op), std::string(group));
  }
  static Tensor backward(const Backprop& back, const Tensor& x, const Geometry& input, int64_t root,
                         const std::string& op, const std::string& group);
};

struct ReduceGrad : Operator, Collective {
  static constexpr const char* name = "reduce_grad";
  static constexpr const char* schema = "(Tensor? x, Tensor out_grad, int root, str op, str group_name) -> Tensor";
  static Tensor kernel(const OptionalTensor& x, const Tensor& g, int64_t root, std::string_view op,
                       std::string_view group_name) {
    const Combiner combiner = checked_combiner(name, op, "out_grad", g);
    TORCH_CHECK(g.is_floating_point(), "torchops.reduce_grad: out_grad must be floating, but it is ", g.scalar_type());
    TORCH_CHECK(x || is_linear(op), "torchops.reduce_grad: the gradient of ", op, " needs x");
    if (x) {
      check_alike(name, "out_grad", g, "x", *x);
      check_sizes(name, "out_grad", g, "x", x->sym_sizes());
    }
    const Tensor dx = g.is_meta() ? at::empty_symint(g.sym_sizes(), g.options())
                                  : compute(x, g, combiner, Group(name, group_name, root));
    return x ? with_strides(dx, dense_strides(*x)) : dx;
  }

  static Tensor compute(const OptionalTensor& x, const Tensor& g, Combiner combiner, const Group& group) {
    if (combiner == Combiner::prod) return product_gradient(*x, g, group);
    if (combiner == Combiner::max || combiner == Combiner::min) return extremum_gradient(*x, g, combiner, group);
    // The fake back end's broadcast writes nothing.
    Tensor dx = group.is_root() ? fresh(g, g.scalar_type()) : at::zeros(g.sizes(), g.options());
    if (group.is_root() && combiner == Combiner::avg) dx.div_(group.size());
    group.broadcast(dx);
    return dx;
  }

  static Tensor stock(const OptionalTensor& /*x*/, const Tensor& /*g*/, int64_t /*root*/, std::string_view /*op*/,
                      std::string_view /*group*/) {
    refuse_transforms();
  }

  static auto saved(const Tensor& /*dx*/, const OptionalTensor& x, const Tensor& /*g*/, int64_t root,
                    std::string_view op, std::string_view group) {
    return std::tuple(x.value_or(Tensor()), root, std::string(op), std::string(group));
  }

  static Pair backward(const Backprop& back, const Tensor& x, int64_t root, const std::string& op,
                       const std::string& group) {
    TORCH_CHECK_NOT_IMPLEMENTED(op != "prod", "torchops.reduce has no second derivative for prod");
    if (is_linear(op)) return {Tensor(), call<Reduce>(back[0], root, op, group)};
    const Tensor shares = call<ReduceGrad>(OptionalTensor(x.detach()), at::ones_like(x), root, op, group);
    return {Tensor(), call<Reduce>(back[0].mul(shares), root, std::string_view("sum"), group)};
  }
};

Tensor Reduce::backward(const Backprop& back, const Tensor& x, const Geometry& input, int64_t root,
                        const std::string& op, const std::string& group) {
  return with_strides(call<ReduceGrad>(if_defined(x), back[0], root, op, group), input.strides);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Reduce, ReduceGrad>(library); }

}  // namespace torchops
