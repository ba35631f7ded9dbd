// Three products over chunks of rows: the logits, which are replaced by their gradient, and the two gradients from
// that.
#include "ops/fused/token_losses.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

#include "ops/products/contract.h"
#include "ops/reductions/records.h"

namespace torchops {
namespace {

using namespace strided;

// Every chunk reads and writes all of the weights' gradient, which takes a quarter as long as its product at this many
// rows. A CPU has less memory to spare.
constexpr int64_t kGpuRows = 4096, kCpuRows = 512;
// A narrow vocabulary takes more rows, to fill the GPU.
constexpr int64_t kLeastLogits = int64_t{1} << 24;
// The classes are cut at a multiple of this, so that all but a few of them go at BLAS's aligned speed.
constexpr int64_t kAlignedClasses = 64;

void replace_with_aten(const TokenJob& job, const Tensor& logits, const Tensor& targets, const Tensor& scales,
                       const Tensor& losses) {
  const Tensor counts = targets.ne(job.ignored).unsqueeze(1);
  const Tensor places = at::where(counts, targets.unsqueeze(1), 0);
  const Tensor weights = job.class_weights.value_or(at::ones({logits.size(1)}, losses.options()));
  const Tensor own = weights.take(places).mul(1 - job.smoothing);
  const Tensor each = weights.mul(job.smoothing / static_cast<double>(logits.size(1)));
  const Tensor wide = job.map.is_identity() ? logits : mapped(logits.to(losses.scalar_type()), job.map);
  const Tensor shares = wide.log_softmax(1, losses.scalar_type());
  Tensor loss = shares.gather(1, places).mul_(own);
  if (job.smoothing != 0) loss += shares.mv(each).unsqueeze(1);
  losses.copy_(at::where(counts, loss.neg_(), 0).squeeze(1));
  if (!scales.defined()) return;
  shares.exp_().mul_(own.add(each.sum())).sub_(each).scatter_add_(1, places, own.neg());
  if (job.map.cap) shares.mul_(slope_of_cap(wide, *job.map.cap));
  logits.copy_(shares.mul_(scales.unsqueeze(1)).masked_fill_(counts.logical_not(), 0));
}

// Writes the rows' losses, and their gradient over them if there are scales.
void replace_logits(const TokenJob& job, const Tensor& logits, const Tensor& targets, const Tensor& scales,
                    const Tensor& losses) {
  const loss::CrossEntropy rows{.dtype = *engine_type(logits.scalar_type()),
                                .rows = logits.size(0),
                                .classes = logits.size(1),
                                .pitch = logits.stride(0),
                                .ignored = job.ignored,
                                .smoothing = job.smoothing,
                                .map = job.map,
                                .differentiates = scales.defined()};
  const Target target = native_target_for(logits);
  const auto plan = select(loss::routes(), rows, target);
  const auto describe = [&]() -> Schedule {
    const int64_t bytes = rows.rows * rows.pitch * logits.element_size();
    const Cost cost = Cost::of_pass(static_cast<double>(rows.differentiates ? 2 * bytes : bytes), target);
    return {{"loss", {plan->route->name, c10::str("rows=", rows.rows), 0, bytes}, cost.device}};
  };
  issue(logits, describe, [&](Stream stream) {
    if (plan->route->role == Role::reference) return replace_with_aten(job, logits, targets, scales, losses);
    loss::CrossEntropy all = rows;
    all.logits = address(logits);
    all.targets = targets.const_data_ptr<int64_t>();
    all.class_weights = address(job.class_weights.value_or(Tensor()));
    all.scales = address(scales);
    all.losses = address(losses);
    plan->route->run(*plan, all, stream);
  });
}

void run_chunks(const TokenJob& job, const std::array<Tensor, 4>& results) {
  const Tensor& dx = results[1];
  const Tensor& dw = results[2];
  const int64_t tokens = job.x.size(0);
  const int64_t classes = job.weights.size(0);
  // Padding to an aligned range costs at most an eighth of a row.
  const int64_t pitch = round_up(classes, classes >= 8 * kAlignedClasses ? kAlignedClasses : loss::kLogitGroup);
  const int64_t most = target_for(job.x).cuda ? std::max(kGpuRows, kLeastLogits / pitch) : kCpuRows;
  const int64_t step = chunk_length(tokens, ceil_div(tokens, most));
  const Tensor buffer = at::empty({step, pitch}, job.x.options()).slice(1, 0, classes);
  const int64_t cut =
      classes * job.x.element_size() % kVectorBytes == 0 ? 0 : classes / kAlignedClasses * kAlignedClasses;
  const bool differentiates = job.wanted[0] || job.wanted[1] || job.wanted[2];
  for_each_chunk(tokens, step, [&](int64_t start, int64_t length) {
    const auto rows = [&](const Tensor& t) { return t.narrow(0, start, length); };
    const Tensor x = rows(job.x);
    const Tensor logits = buffer.slice(0, 0, x.size(0));
    // Calls visit(logits, weights, first class, end) for each range of the classes.
    const auto for_each_range = [&](auto visit) {
      for (const auto& [begin, end] : {std::pair(int64_t{0}, cut), std::pair(cut, classes)}) {
        if (begin < end) visit(logits.slice(1, begin, end), job.weights.slice(0, begin, end), begin, end);
      }
    };
    for_each_range([&](const Tensor& part, const Tensor& w, int64_t begin, int64_t end) {
      contract(Matrices::of(x, "input"), Matrices::of(w, "linear_weight").transposed(), Matrices::of(part, "logits"),
               job.bias ? Scaling{1, 1, job.bias->slice(0, begin, end)} : Scaling{});
    });
    replace_logits(job, logits, rows(job.targets), differentiates ? rows(*job.scales) : Tensor(), rows(results[0]));
    for_each_range([&](const Tensor& part, const Tensor& w, int64_t begin, int64_t end) {
      const Matrices g = Matrices::of(part, "logits");
      if (job.wanted[0]) {
        const Tensor to = rows(dx);
        contract(g, Matrices::of(w, "linear_weight"), Matrices::of(to, "dinput"), {1, begin > 0 ? 1 : 0, to});
      }
      if (job.wanted[1]) {
        const Tensor to = dw.slice(0, begin, end);
        contract(g.transposed(), Matrices::of(x, "input"), Matrices::of(to, "dweight"), {1, start > 0 ? 1 : 0, to});
      }
    });
    if (!job.wanted[2]) return;
    const Dims dims("linear_cross_entropy", {0}, logits.sym_sizes(), /*keepdim=*/false);
    const Tensor sums = recorded_as("dbias", [&] {
      return sum_kernel(SumKind::sum, logits, dims, results[3].scalar_type(), dense_strides(logits));
    });
    issue(sums, [&](Stream /*stream*/) { start == 0 ? results[3].copy_(sums) : results[3].add_(sums); });
  });
}

struct TokenLosses : Operator {
  static constexpr const char* name = "_token_losses";
  static constexpr const char* schema =
      "(Tensor x, Tensor weights, Tensor targets, Tensor? bias, Tensor? class_weights, Tensor? scales, int ignored, "
      "float smoothing, bool[3] wanted, float logit_scale=1.0, float? softcap=None) -> (Tensor, Tensor, Tensor, "
      "Tensor)";
  static constexpr Autograd autograd = Autograd::none;

  static std::tuple<Tensor, Tensor, Tensor, Tensor> kernel(const Tensor& x, const Tensor& weights,
                                                           const Tensor& targets, const OptionalTensor& bias,
                                                           const OptionalTensor& class_weights,
                                                           const OptionalTensor& scales, int64_t ignored,
                                                           double smoothing, std::array<bool, 3> wanted,
                                                           double logit_scale, std::optional<double> softcap) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto dense = [](const OptionalTensor& t) { return t ? OptionalTensor(t->contiguous()) : t; };
    const TokenJob job{
        x,         weights, targets.contiguous(),           bias, dense(class_weights), dense(scales), ignored,
        smoothing, wanted,  logit_map(logit_scale, softcap)};
    check_tokens(job);
    const at::TensorOptions wide = x.options().dtype(at::toOpMathType(x.scalar_type()));
    const auto empty = [&](bool yes, Sizes sizes) { return at::empty_symint(yes ? sizes : Sizes({0}), wide); };
    const std::array<Tensor, 4> results{empty(true, x.sym_size(0)), empty(wanted[0], x.sym_sizes()),
                                        empty(wanted[1], weights.sym_sizes()), empty(wanted[2], weights.sym_size(0))};
    if (!x.is_meta()) {
      const Tensor valid =
          targets.eq(ignored).logical_or_(targets.ge(0).logical_and_(targets.lt(weights.size(0)))).all();
      constexpr const char* kMessage = "torchops.linear_cross_entropy: a target is out of bounds";
      TORCH_CHECK_INDEX(!x.device().is_cpu() || valid.item<bool>(), kMessage);
      at::_assert_async(valid, kMessage);
    }
    if (needs_plan(results[0])) {
      run_chunks(job, results);
    } else if (!x.is_meta()) {
      for (const Tensor& result : results) result.zero_();
    }
    return {results[0], results[1], results[2], results[3]};
  }
};

}  // namespace

LogitMap logit_map(double scale, std::optional<double> cap) {
  TORCH_CHECK_VALUE(std::isfinite(scale), "torchops.linear_cross_entropy: logit_scale must be finite, not ", scale);
  TORCH_CHECK_VALUE(!cap || (std::isfinite(*cap) && *cap > 0),
                    "torchops.linear_cross_entropy: softcap must be None, or positive and finite, not ",
                    cap.value_or(0));
  return {scale, cap};
}

Tensor mapped(const Tensor& logits, const LogitMap& map) {
  if (map.cap) return logits.mul(map.scale / *map.cap).tanh().mul(*map.cap);
  return map.scale == 1 ? logits : logits.mul(map.scale);
}

Tensor slope_of_cap(const Tensor& mapped_logits, double cap) { return mapped_logits.div(cap).square().neg().add(1); }

void check_tokens(const TokenJob& job) {
  static constexpr const char* kOp = "linear_cross_entropy";
  const auto& [x, weights, targets, bias, class_weights, scales, ignored, smoothing, wanted, map] = job;
  TORCH_CHECK(x.dim() == 2 && weights.dim() == 2 && same_sizes(x.sym_size(1), weights.sym_size(1)), "torchops.", kOp,
              ": the rows of input ", x.sym_sizes(), " and of linear_weight ", weights.sym_sizes(), " must be as long");
  TORCH_CHECK(is_real_floating(x.scalar_type()), "torchops.", kOp, " takes real floating types, not ", x.scalar_type());
  TORCH_CHECK(!TORCH_GUARD_OR_FALSE(weights.sym_size(0).sym_eq(0)) &&
                  !TORCH_STATICALLY_KNOWN_TRUE(weights.sym_size(0).sym_gt(1 << 30)),
              "torchops.", kOp, ": linear_weight ", weights.sym_sizes(), " must have from 1 to 2^30 classes");
  TORCH_CHECK(smoothing >= 0 && smoothing <= 1, "torchops.", kOp, ": label_smoothing must be between 0 and 1, not ",
              smoothing);
  TORCH_CHECK(scales || !(wanted[0] || wanted[1] || wanted[2]), "torchops.", kOp, ": a gradient needs scales");
  check_alike(kOp, "input", x, "linear_weight", weights);
  const auto check_vector = [&job](const char* label, const OptionalTensor& t, const Tensor& along,
                                   at::ScalarType type) {
    TORCH_CHECK(!t || (same_sizes(t->sym_sizes(), along.sym_size(0)) && t->scalar_type() == type &&
                       t->device() == job.x.device()),
                "torchops.", kOp, ": ", label, " must be ", along.sym_size(0), " of ", type, " on ", job.x.device(),
                ", but it is ", t->sym_sizes(), " of ", t->scalar_type(), " on ", t->device());
  };
  check_vector("target", targets, x, at::kLong);
  check_vector("linear_bias", bias, weights, x.scalar_type());
  check_vector("weight", class_weights, weights, at::toOpMathType(x.scalar_type()));
  check_vector("scales", scales, x, at::toOpMathType(x.scalar_type()));
}

std::array<Tensor, 4> token_losses(const TokenJob& job) {
  const auto [losses, dx, dw, db] =
      call_below_autograd<TokenLosses>(job.x, job.weights, job.targets, job.bias, job.class_weights, job.scales,
                                       job.ignored, job.smoothing, job.wanted, job.map.scale, job.map.cap);
  return {losses, dx, dw, db};
}

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<TokenLosses>(library); }

}  // namespace torchops
