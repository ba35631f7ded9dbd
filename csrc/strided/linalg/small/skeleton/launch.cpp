#include "strided/linalg/small/skeleton/launch.h"

#include <stdexcept>

#include "strided/linalg/small/algebra/matrix.h"

namespace strided::small {
namespace {

int64_t element_bytes(Dtype dtype, Element element) {
  const int64_t real = is_double(dtype) ? 8 : 4;
  return std::array<int64_t, 5>{size_of(dtype), real, 2 * real, 4, kWorkReals * real}[static_cast<int>(element)];
}

// Whether the operand's columns are what is adjacent in global memory.
bool is_by_rows(const Problem& p, int operand) {
  const Shape shape = p.routine->operands[operand].shape;
  const Layout& layout = p.layouts[operand];
  return p.extent(shape.rows) == 1 || (p.extent(shape.columns) > 1 && layout.column_stride <= layout.row_stride);
}

// Of the operand, and of those that take its place.
int64_t most_rows(const Problem& p, int operand) {
  int64_t rows = p.extent(p.routine->operands[operand].shape.rows);
  for (int i = operand + 1; i < p.routine->operand_count; ++i) {
    const Operand& guest = p.routine->operands[i];
    if (guest.host == operand) rows = std::max(rows, p.extent(guest.shape.rows));
  }
  return rows;
}

// Shared memory, divided among the operands.
struct Arrangement {
  std::array<Place, kMaxOperands> places{};
  int64_t bytes = kExchangeBytes;
  bool clears = false;

  Arrangement(const Problem& p, int thread_order, int lanes, int64_t items) {
    // A thread has read its square inputs before it writes a result, so a result can take the place of any of them.
    SmallVector<int, kMaxOperands> vacated;
    for (int i = 0; i < p.routine->operand_count; ++i) {
      const Operand& operand = p.routine->operands[i];
      const bool given = p.layouts[i].given;
      const bool in_registers = thread_order != 0 && operand.shape.is_matrix() && !operand.shape.has_sides();
      if (in_registers && operand.use != Use::input && !given) continue;
      if (thread_order != 0 && operand.shape.element == Element::work) continue;
      if (operand.shape.is_matrix() && operand.use == Use::output && !given && operand.host < 0) continue;
      const int64_t item_bytes =
          thread_order != 0 ? lay_out_for_thread(p, i, thread_order) : lay_out_for_team(p, i, lanes);
      if (operand.use == Use::input && !given) clears = true;
      if (in_registers && operand.use == Use::output && !vacated.empty()) {
        places[i].start = places[vacated.back()].start;
        vacated.resize(vacated.size() - 1);
      } else if (!in_registers && operand.host >= 0) {
        places[i] = places[operand.host];
        continue;
      } else {
        places[i].start = static_cast<int>(bytes);
        bytes += round_up(items * item_bytes, kVectorBytes);
      }
      places[i].item_bytes = static_cast<int>(item_bytes);
      if (in_registers && operand.use == Use::input) vacated.push_back(i);
    }
  }

 private:
  // In the order of global memory. Items are an odd number of elements apart, so a warp meets no bank conflict.
  int64_t lay_out_for_thread(const Problem& p, int i, int order) {
    const Operand& operand = p.routine->operands[i];
    const auto padded = [&](Extent e) { return e == Extent::one || e == Extent::sides ? p.extent(e) : order; };
    const int64_t rows = padded(operand.shape.rows), columns = padded(operand.shape.columns);
    const bool by_rows = is_by_rows(p, i);
    places[i].row_step = static_cast<int>(by_rows ? columns : 1);
    places[i].column_step = static_cast<int>(by_rows ? 1 : rows);
    note_padding(p, operand, rows * columns);
    return (rows * columns | 1) * element_bytes(p.dtype, operand.shape.element);
  }

  // As SharedMatrix has it. Eight lanes share each access, so narrower teams are staggered to fill the banks together.
  int64_t lay_out_for_team(const Problem& p, int i, int lanes) {
    const Operand& operand = p.routine->operands[i];
    const int64_t size = element_bytes(p.dtype, operand.shape.element);
    places[i].row_step = places[i].column_step = 1;
    const int64_t tile = tile_order(static_cast<int>(size_of(p.dtype)));
    const int64_t rows = round_up(most_rows(p, i), tile);
    if (operand.shape.rows == Extent::one) return size;
    if (!operand.shape.is_matrix()) return (ceil_div(rows * size, kVectorBytes) | 1) * kVectorBytes;
    const int64_t columns = round_up(p.extent(operand.shape.columns), tile);
    const int64_t pitch = columns * size / kVectorBytes | 1;
    places[i].row_step = static_cast<int>(pitch * kVectorBytes / size);
    note_padding(p, operand, rows * columns);
    int64_t vectors = rows * pitch + ((rows - 1) >> kSkewShift);
    if (lanes < 8) vectors = round_up(vectors - lanes, int64_t{2} * lanes) + lanes;
    return vectors * kVectorBytes;
  }

  void note_padding(const Problem& p, const Operand& operand, int64_t elements) {
    clears |= operand.use == Use::input && elements != p.extent(operand.shape.rows) * p.extent(operand.shape.columns);
  }
};

// A transfer's axes, before they are shared among the threads. `inner` is the matrix's denser axis.
struct Nest {
  TransferAxis inner, outer, items;
};

// Moves 16 bytes at a time if that many are adjacent at both ends: along a row, or along a gapless run of items.
void widen(Transfer& t, Nest& nest, const Launch& launch, bool in_tiles) {
  const int size = t.unit_bytes, width = kVectorBytes / size, area = nest.inner.size * nest.outer.size;
  const auto follows = [](const TransferAxis& axis, int step) {
    return axis.size == 1 || (axis.global_step == step && axis.shared_step == step);
  };
  int64_t offsets = static_cast<int64_t>(reinterpret_cast<uintptr_t>(t.global));
  for (int d = 0; d < launch.rank; ++d) offsets |= t.batch_steps[d];
  if (in_tiles) offsets |= nest.outer.global_step | nest.items.global_step;
  if (width == 1 || t.conj || offsets % kVectorBytes != 0 || !follows(nest.inner, size)) return;
  if (in_tiles) {
    if (nest.inner.size % width != 0) return;
    nest.inner = {kVectorBytes, nest.inner.size / width, kVectorBytes};
  } else {
    const bool gapless = follows(nest.outer, nest.inner.size * size) && follows(nest.items, area * size);
    if (!gapless || launch.items % width != 0 || launch.count % width != 0) return;
    nest = {{kVectorBytes, area, kVectorBytes},
            {},
            {int64_t{area} * kVectorBytes, launch.items / width, area * kVectorBytes}};
    nest.items.item_shift = log2_of(width);
  }
  t.unit_bytes = kVectorBytes;
}

// The densest axis gets adjacent threads, as many as it can use.
void share_out(Transfer& t, const Nest& nest, int threads) {
  t.axes[0] = nest.inner, t.axes[1] = nest.outer, t.axes[2] = nest.items;
  if (nest.items.global_step != 0 && nest.items.global_step < nest.inner.global_step)
    std::rotate(t.axes, t.axes + 2, t.axes + 3);
  const auto reciprocal = [](int n) { return static_cast<int>(ceil_div(1 << TransferAxis::kReciprocalShift, n)); };
  t.threads = 1;
  for (TransferAxis& axis : t.axes) {
    axis.step_reciprocal = reciprocal(t.threads);
    axis.threads = std::min(axis.size, threads / t.threads);
    t.threads *= axis.threads;
    axis.span_reciprocal = reciprocal(t.threads);
  }
  const auto shorter = [](const TransferAxis& a, const TransferAxis& b) {
    return a.size * b.threads < b.size * a.threads;
  };
  std::iter_swap(std::max_element(t.axes, t.axes + 3, shorter), t.axes + 2);
}

Transfer describe_transfer(const Problem& p, int i, void* data, const Launch& launch) {
  const Shape shape = p.routine->operands[i].shape;
  const Layout& layout = p.layouts[i];
  const Place& place = launch.places[i];
  const int size = static_cast<int>(element_bytes(p.dtype, shape.element));
  const bool in_tiles = launch.thread_order == 0 && shape.is_matrix();
  const auto axis = [&](Extent e, int64_t stride, int step) {
    return TransferAxis{p.extent(e) > 1 ? stride * size : 0, static_cast<int>(p.extent(e)), step * size};
  };
  Transfer t;
  t.global = static_cast<char*>(data);
  t.shared = place.start;
  t.unit_bytes = size;
  t.conj = layout.conj && is_complex(p.dtype);
  for (size_t d = 0; d < p.batch.size(); ++d) t.batch_steps[d] = p.batch[d].stride[i] * size;
  Nest nest{axis(shape.columns, layout.column_stride, place.column_step),
            axis(shape.rows, layout.row_stride, place.row_step),
            {t.batch_steps[0], launch.items, place.item_bytes}};
  t.batch_steps[0] *= launch.items;
  nest.items.item_shift = 0;
  if (in_tiles) nest.outer.skew_shift = kSkewShift;
  if (!is_by_rows(p, i)) std::swap(nest.inner, nest.outer);
  widen(t, nest, launch, in_tiles);
  share_out(t, nest, launch.threads);
  return t;
}

Launch describe_launch(const Plan& plan, const Problem& p, const Buffers& buffers) {
  const Arrangement arrangement(p, plan.thread_order, plan.lanes, plan.items);
  Launch launch{p.dtype, plan.thread_order, plan.lanes, plan.threads, plan.items, static_cast<int>(arrangement.bytes)};
  for (const Extent e : {Extent::one, Extent::m, Extent::n, Extent::k, Extent::sides})
    launch.extents[static_cast<int>(e)] = static_cast<int>(p.extent(e));
  launch.options = p.options;
  launch.clears = arrangement.clears;
  launch.rank = std::max(static_cast<int>(p.batch.size()), 1);
  launch.count = first(p.batch).size;
  launch.blocks = 1;
  for (int d = 0; d < launch.rank; ++d) {
    const int64_t blocks = d == 0 ? ceil_div(launch.count, plan.items) : p.batch[d].size;
    launch.block_counts[d] = static_cast<unsigned>(blocks);
    launch.blocks *= blocks;
  }
  if (launch.blocks > INT32_MAX) throw std::length_error("torchops: the problem needs more than 2^31 blocks");
  std::copy(arrangement.places.begin(), arrangement.places.end(), launch.places);
  for (const Use use : {Use::input, Use::output}) {
    for (int i = 0; i < p.routine->operand_count; ++i) {
      if (!p.layouts[i].given || p.routine->operands[i].use != use) continue;
      launch.given |= 1U << i;
      launch.transfers[launch.inputs + launch.outputs] = describe_transfer(p, i, buffers.data[i], launch);
      ++(use == Use::input ? launch.inputs : launch.outputs);
    }
  }
  return launch;
}

}  // namespace

int64_t staged_bytes(const Plan& plan, int64_t items) {
  Problem piece = plan.core;
  piece.sides = plan.piece;
  return Arrangement(piece, plan.thread_order, plan.lanes, items).bytes;
}

void for_each_launch(const Plan& plan, const Buffers& buffers, const std::function<void(const Launch&)>& run) {
  Problem p = plan.core;
  Buffers last = buffers;
  Axis<kMaxOperands> pieces{p.sides / plan.piece};
  for (int i = 0; i < p.routine->operand_count; ++i) {
    if (!p.routine->operands[i].shape.has_sides() || !p.layouts[i].given) continue;
    pieces.stride[i] = plan.piece * p.layouts[i].column_stride;
    last.data[i] = static_cast<char*>(buffers.data[i]) + pieces.size * pieces.stride[i] * size_of(p.dtype);
  }
  p.sides %= plan.piece;
  if (p.sides != 0) run(describe_launch(plan, p, last));
  p.sides = plan.piece;
  if (pieces.size > 1) {
    const bool leads = pieces.size > first(p.batch).size;
    p.batch = leads ? join(Axes<kMaxOperands>{pieces}, p.batch) : join(p.batch, Axes<kMaxOperands>{pieces});
  }
  run(describe_launch(plan, p, buffers));
}

}  // namespace strided::small
