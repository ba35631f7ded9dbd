#include "strided/linalg/factor/plan.h"

namespace strided::factor {

const std::vector<const Route*>& routes() {
  static const std::vector<const Route*> all{STRIDED_FACTOR_ROUTES(STRIDED_LIST_ROUTE)};
  return all;
}

}  // namespace strided::factor
