// Checks the axes of TMA's tensor maps against the driver's rules and against plain address arithmetic, for every
// operand with a few small axes. Prints how many have a map of three axes, a map of four, and no map.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "strided/gemm/routes/wgmma/tensor_map.h"

using namespace strided;
using namespace strided::gemm::wgmma;

namespace {

struct Operand {
  Axis<1> along, across;
  Axes<1> others;
};

void require(bool holds, const char* rule, const Operand& operand) {
  if (holds) return;
  std::fprintf(stderr, "%s fails for these sizes and strides:", rule);
  for (const auto& axis : join({operand.along, operand.across}, operand.others))
    std::fprintf(stderr, " %lld by %lld,", static_cast<long long>(axis.size), static_cast<long long>(axis.stride[0]));
  std::exit(1);
}

// The other axes may belong to either of the block's groups, or to the batch.
std::optional<TensorMapAxes> map_of(const Operand& o, int turn) {
  Axes<1> groups[] = {{o.along}, {o.across}, {}};
  for (const auto& axis : o.others) groups[turn++ % 3].push_back(axis);
  return tensor_map_axes(groups[0], groups[1], groups[2], 0);
}

void check(const Operand& operand, const TensorMapAxes& map) {
  require(map.along == operand.along && map.across == operand.across, "The block's own axes", operand);
  Axis<1> before = map.along;
  for (const Axis<1>& axis : {map.inner, map.across, map.outer}) {
    const int64_t stride = axis.stride[0];
    require(stride % kVectorElements == 0, "Whole vectors", operand);
    require(stride % before.stride[0] == 0 && stride >= before.size * before.stride[0], "Nesting", operand);
    before = axis;
  }
  // The kernel finds a block's coordinates by the same two divisions.
  for (int64_t position = 0; position < count(operand.others); ++position) {
    const int64_t offset = offsets_at(operand.others, position)[0];
    const int64_t outer = offset / map.outer.stride[0];
    const int64_t inner = offset % map.outer.stride[0] / map.inner.stride[0];
    require(inner < map.inner.size && outer < map.outer.size, "Bounds", operand);
    require(inner * map.inner.stride[0] + outer * map.outer.stride[0] == offset, "The address", operand);
  }
}

// A dense tensor has a map in whatever order its axes are stored, with or without padding after each line.
void check_dense_tensors() {
  std::array<int, 5> order{0, 1, 2, 3, 4};
  do {
    for (const int64_t line : {21, 24}) {
      Axes<1> axes{{5}, {2}, {3}, {4}, {7}};
      int64_t stride = 24;
      for (const int axis : order) axes[axis].stride[0] = std::exchange(stride, stride * axes[axis].size);
      const Operand operand{{line, {1}}, axes[0], rest(axes)};
      const auto map = map_of(operand, 0);
      require(map.has_value(), "Having a map", operand);
      check(operand, *map);
    }
  } while (std::next_permutation(order.begin(), order.end()));
}

}  // namespace

int main() {
  check_dense_tensors();
  const Operand huge{{64, {1}}, {64, {64}}, {{2, {int64_t{1} << 34}}}};
  require(!map_of(huge, 0), "The limit of 31 bits", huge);

  std::vector<Axis<1>> choices;
  for (const int64_t size : {1, 2, 3}) {
    for (const int64_t vectors : {0, 1, 2, 3, 4, 6, 8, 9, 12, 18, 24, 36})
      choices.push_back({size, {vectors * kVectorElements}});
  }
  int three = 0, four = 0, none = 0;
  for (const int64_t length : {5, 8, 9, 16}) {
    for (const auto& across : choices) {
      for (const auto& a : choices) {
        for (const auto& b : choices) {
          for (const auto& c : choices) {
            const Operand operand{{length, {1}}, across, {a, b, c}};
            const auto map = map_of(operand, three + four + none);
            if (map) check(operand, *map);
            ++(!map ? none : map->inner.size > 1 ? four : three);
          }
        }
      }
    }
  }
  std::printf("%d %d %d\n", three, four, none);
}
