// BLAS takes one M, one N and one K axis and a batch. This searches the ways to present a product like that:
// which operands to pack, which axes form the matrices, and what becomes of the other axes.
#include "strided/gemm/routes/blas/plan.h"

#include "strided/core/runs.h"
#include "strided/gemm/cost.h"
#include "strided/gemm/packing.h"
#include "strided/gemm/routes/blas/faults.h"
#include "strided/gemm/search.h"

namespace strided::gemm::blas {
namespace {

// An aligned start is not enough for cuBLAS's fast half and fp64 kernels: a line's length must be aligned too. A group
// can be lengthened if both operands that have it are packed.
std::vector<Group> groups_to_lengthen(const Product& p, unsigned packs) {
  // fp64 gains only a fifth, which has to pay for zeroing the margins.
  if (!is_half(p.dtype) && (p.dtype != Dtype::f64 || p.outputs() < (int64_t{1} << 29) / count(p.k))) return {};
  std::vector<Group> groups;
  for (int operand : {A, B, C}) {
    const MatrixGroups& shape = kShapes[operand];
    const Group line = storage_order(p, operand)[0];
    const unsigned owners = 1U << operand | 1U << (line == shape.rows ? shape.row_partner : shape.column_partner);
    const bool odd = count(p.*line) > 1 && count(p.*line) != in_whole_vectors(count(p.*line), p.dtype);
    if (odd && (packs & owners) == owners) groups.push_back(line);
  }
  return groups;
}

class Search {
 public:
  Search(const Product& product, const Target& target, const Sharing& sharing)
      : product_(product), target_(target), sharing_(sharing) {}

  std::optional<Plan> run() {
    for (unsigned packs = 0; packs < 8 && !as_it_lies_; ++packs) {
      try_packing(packs, false);
      // BLAS conjugates only what it also transposes, and a result stored the other way round changes which that is.
      // On the CPU that measured slower than the copy.
      const bool conjugates =
          (product_.conj[A] && (packs >> A & 1) == 0) || (product_.conj[B] && (packs >> B & 1) == 0);
      if (target_.cuda && conjugates && (packs >> C & 1) != 0) try_packing(packs, true);
    }
    return best_;
  }

 private:
  void try_packing(unsigned packs, bool turns_result) {
    Plan plan;
    plan.microseconds = 0;
    plan.core = product_;
    unsigned unsettled = packs;
    const std::vector<Group> lengthened = target_.cuda ? groups_to_lengthen(product_, packs) : std::vector<Group>{};
    // The shared operand goes first, so that both of its readers ask for the same layout.
    const int start = std::max(sharing_.operand, 0);
    for (int i = 0; i < 3; ++i) {
      const int operand = (start + i) % 3;
      if ((packs >> operand & 1) == 0) continue;
      plan.packed[operand] =
          pack(plan.core, operand, /*long_line=*/2048, operand == C && turns_result, unsettled, lengthened);
      unsettled &= ~(1U << operand);
      double share = 1;
      if (operand == sharing_.operand) share = sharing_.first ? 0.6 : plan.packed[operand] == sharing_.done ? 0 : 1;
      if (operand == C && product_.addend == Addend::result) share = 2;
      plan.microseconds += share * packing_cost(*plan.packed[operand], product_.dtype, target_);
    }
    if (plan.scratch_bytes() > product_.scratch_limit || (best_ && plan.microseconds >= best_->microseconds)) return;
    plan.core.collapse_axes();
    for (const Group group : lengthened) {
      int64_t& size = (plan.core.*group)[0].size;
      size = in_whole_vectors(size, product_.dtype);
      // The epilogue would read past the end of the bias.
      if (group == &Product::n) plan.core.demote_bias();
    }
    for_each_choice(plan.core, [&](size_t m, size_t n, size_t k) { try_matrices(plan, m, n, k); });
  }

  void try_matrices(Plan plan, size_t m, size_t n, size_t k) {
    Product& p = plan.core;
    const bool whole_row = p.n.size() <= 1;
    p.batch = collapse(join(join(p.batch, keep_only(p.m, m)), keep_only(p.n, n)), C);
    plan.steps = keep_only(p.k, k);
    if (!whole_row) p.demote_bias();

    // Half types must not be rounded between steps, so their steps add into a partial sum.
    if (plan.steps.empty() || !is_half(p.dtype)) try_batching(plan);
    if (target_.cuda && !plan.packed[C] && p.batch.size() + 2 <= kMaxRank) try_partials(plan);
  }

  // Spreads the sum over a batch of partial sums: its longest outer axis if it has one, else pieces of K.
  void try_partials(const Plan& whole) {
    const Product& p = whole.core;
    const bool outer = !whole.steps.empty();
    // cuBLAS can be trusted to split a single product that is in a half type or has a vector.
    const bool trusted = p.batch.empty() && (is_half(p.dtype) || std::min(count(p.m), count(p.n)) == 1);
    const int64_t least_piece = is_half(p.dtype) ? 256 : 96;
    if (!outer && (trusted || count(p.k) < (is_half(p.dtype) ? 8 : 10) * least_piece)) return;
    const size_t longest = longest_axis(whole.steps);
    const int64_t length = outer ? whole.steps[longest].size : count(p.k);
    const int64_t most = target_.split_k ? most_partials(whole) : 1;
    int64_t tried = INT64_MAX;
    for (int64_t parts = std::min(most, outer ? length : length / least_piece); parts >= 1; --parts) {
      if (length % parts != 0 || parts > tried / 2) continue;
      tried = parts;
      Plan plan = whole;
      Axis<3>& axis = outer ? plan.steps[longest] : plan.core.k[0];
      axis.size /= parts;
      const int64_t part_elements = use_partials(plan, parts);
      plan.core.batch.push_back({parts, {axis.stride[A] * axis.size, axis.stride[B] * axis.size, part_elements}});
      plan.core.batch = collapse(plan.core.batch, C);
      plan.core.alignment[C] = kVectorBytes;
      plan.steps = collapse(plan.steps, A);
      plan.microseconds += partials_cost(plan, target_);
      try_batching(plan);
    }
  }

  // A batch of several axes is either pointer arrays, or one axis per call and a loop over the others.
  void try_batching(const Plan& whole) {
    const Axes<3>& batch = whole.core.batch;
    if (target_.cuda && batch.size() > 1 && batch.size() <= kMaxRank) consider(whole);
    for (size_t i = 0; i < std::max<size_t>(batch.size(), 1); ++i) {
      Plan plan = whole;
      plan.calls = keep_only(plan.core.batch, i);
      consider(plan);
    }
  }

  void consider(Plan plan) {
    Product& p = plan.core;
    if (std::max({count(p.m), count(p.n), count(p.k)}) > INT32_MAX ||
        plan.scratch_bytes() + plan.pointer_bytes() > p.scratch_limit)
      return;
    for (const auto& axis : join(plan.calls, plan.steps)) {
      for (int i : {A, B, C})
        p.alignment[i] = std::min(p.alignment[i], alignment_of(axis.stride[i] * size_of(p.dtype)));
    }
    // BLAS writes a row-major result; the other order is the transposed product.
    plan.transposed = !as_matrix(first(p.m), first(p.n), C).row_major;
    if (plan.transposed) {
      p.transpose();
      swap_operands(plan.calls);
      swap_operands(plan.steps);
    }
    std::array<Matrix, 3> matrices;
    int alignment = kVectorBytes;
    for (int operand : {A, B, C}) {
      const Axis<3> rows = first(p.*kShapes[operand].rows);
      const Axis<3> columns = first(p.*kShapes[operand].columns);
      matrices[operand] = as_matrix(rows, columns, operand);
      if (matrices[operand].ld == 0 || overflows_offsets(matrices[operand], rows.size * columns.size, p.dtype, target_))
        return;
      if (operand != C && p.conj[operand] && matrices[operand].row_major) return;
      alignment = std::min(alignment, line_alignment(p, operand, matrices[operand]));
      // cuBLAS cannot see the pointers in an array, and takes them to be aligned.
      for (const auto& axis : p.batch) {
        const int bytes = std::min(p.alignment[operand], alignment_of(axis.stride[operand] * size_of(p.dtype)));
        if (p.batch.size() > 1 && bytes < kVectorBytes) return;
      }
    }
    if (!matrices[C].row_major) return;

    const bool epilogue = target_.cuda && !plan.transposed && p.bias_stride == 0 && alignment == kVectorBytes &&
                          !is_complex(p.dtype) && p.batch.size() <= 1 && plan.steps.empty() && plan.partials == 0 &&
                          count(p.n) > 1;
    if (!epilogue) p.demote_bias();
    if (p.addend == Addend::result) {
      const auto bytes = static_cast<double>(product_.outputs() * size_of(p.dtype));
      plan.microseconds += stream_cost(bytes * (plan.packed[C] && product_.addend == Addend::row ? 4 : 2), target_);
    }
    const auto calls = static_cast<double>(count(plan.calls) * count(plan.steps));
    plan.microseconds += calls * call_cost(plan, matrices, target_);
    plan.direct = calls == 1 && !plan.packed[A] && !plan.packed[B] && !plan.packed[C];
    plan.aligned = alignment == kVectorBytes;
    // A direct call is what torch makes, so a kernel of ours has to beat it by more than the estimates' usual error.
    plan.margin = (plan.direct ? target_.profile().margins.direct_call_factor : 1) * trust(target_);
    as_it_lies_ |= plan.direct && plan.aligned && p.batch.size() <= 1 && product_.m.size() <= 1 &&
                   product_.n.size() <= 1 && !is_complex(p.dtype);
    keep_faster(best_, plan);
  }

  const Product& product_;
  const Target& target_;
  const Sharing& sharing_;
  std::optional<Plan> best_;
  bool as_it_lies_ = false;  // one aligned call takes it, and a copy would find no axes to merge
};

std::optional<Plan> make_plan(const Request& request) {
  Product product = request.problem;
  if (product.addend == Addend::dense) product.addend = Addend::result;
  return Search(product, request.target, request.problem.sharing).run();
}

}  // namespace

void Plan::remark(Summary& summary, const Names& /*names*/) const {
  summary.scratch_bytes += pointer_bytes();
  if (pointer_bytes() != 0) summary.detail += ", pointer arrays";
  if (!calls.empty()) summary.detail += ", " + describe(calls) + " calls";
  if (!steps.empty()) summary.detail += ", summed over " + describe(steps) + " calls";
}

const Route kRoute = Route::of<make_plan>("blas", Role::baseline);

}  // namespace strided::gemm::blas
