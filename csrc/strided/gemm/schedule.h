// The steps that compute a Product. Execution runs them, `explain` prints them and the override prices them.
#pragma once

#include "strided/gemm/plan.h"

namespace strided::gemm {

enum class Action : uint8_t {
  pack,         // the operand into its scratch, whose margins are zeroed
  reuse,        // the operand's scratch is that of the product before
  copy_addend,  // into the result, because the epilogue cannot read it where it lies
  multiply,     // the route's kernel, or its library calls
  finish,       // adds the partial sums into the result
  unpack,       // the result from its scratch
};

struct Step {
  Action action;
  int operand = C;
};

struct Schedule {
  Route::Chosen plan;
  std::vector<Step> steps;
};

// The product must have at least one result and one term. `in_place` says that the result holds the addend already.
Schedule make_schedule(Product product, const Target& target, const Sharing& sharing = {}, bool in_place = false);

Summary summarize(const Schedule& schedule, const Names& names);

}  // namespace strided::gemm
