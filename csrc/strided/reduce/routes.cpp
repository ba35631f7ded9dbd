#include "strided/reduce/routes.h"

namespace strided::reduce {

const std::vector<const Route*>& routes() {
  static const std::vector<const Route*> all{STRIDED_REDUCE_ROUTES(STRIDED_LIST_ROUTE)};
  return all;
}

Route::Chosen choose(const Problem& problem, const Target& target) { return select(routes(), problem, target); }

Summary summarize(const Reduction& r, const Plan& plan) {
  std::string text = "kept=" + describe(r.kept) + " reduced=" + describe(r.reduced);
  if (scratch_bytes(r, plan) != 0) text += ", " + std::to_string(plan.splits) + " partial results";
  return {plan.route->name, text, 0, scratch_bytes(r, plan)};
}

}  // namespace strided::reduce
