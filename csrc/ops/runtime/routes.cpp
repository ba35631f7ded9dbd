#include "ops/runtime/routes.h"

#include <torch/library.h>

#include "strided/gemm/argmax/gradient.h"
#include "strided/gemm/argmax/plan.h"
#include "strided/gemm/fused/plan.h"
#include "strided/gemm/routes.h"
#include "strided/linalg/factor/plan.h"
#include "strided/linalg/small/plan.h"
#include "strided/linalg/trsm/gradient/plan.h"
#include "strided/linalg/trsm/plan.h"
#include "strided/loss/cross_entropy.h"
#include "strided/reduce/routes.h"

namespace torchops {
namespace {

using namespace strided;

std::vector<RouteSetting> list_settings() {
  std::vector<RouteSetting> all{{"auto", Routes::all},
                                {"vendor", Routes::vendor},
                                {"kernels", Routes::kernels},
                                {"reference", Routes::reference},
                                {"cuda_plans", Routes::vendor, nullptr, true}};
  const auto add = [&](const char* family, const auto& routes) {
    for (const auto* route : routes) {
      const std::string name = c10::str(family, ".", route->name);
      all.push_back({name, Routes::only, route});
      if (route->role != Role::reference) all.push_back({"-" + name, Routes::without, route});
    }
  };
  add("matmul", gemm::routes());
  add("matmul_grad", gemm::fused::routes());
  add("reduce", reduce::routes());
  add("solve", trsm::routes());
  add("solve_grad", trsm::gradient::routes());
  add("factor", factor::routes());
  add("small", small::routes());
  add("matmul_max", gemm::argmax::routes());
  add("matmul_max_grad", gemm::argmax::gradient_routes());
  add("loss", loss::routes());
  return all;
}

const std::vector<RouteSetting> kSettings = list_settings();
std::atomic<const RouteSetting*> current_setting{kSettings.data()};

std::vector<std::string> setting_names() {
  std::vector<std::string> names;
  names.reserve(kSettings.size());
  for (const RouteSetting& setting : kSettings) names.push_back(setting.name);
  return names;
}

std::string set_routes(const std::string& name) {
  for (const RouteSetting& setting : kSettings) {
    if (setting.name == name || setting.name == "matmul." + name) return current_setting.exchange(&setting)->name;
  }
  TORCH_CHECK_VALUE(false, "torchops: routes must be one of ", c10::Join(", ", setting_names()), ", but got '", name,
                    "'");
}

}  // namespace

const RouteSetting& route_setting() { return *current_setting.load(); }

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_set_routes(str name) -> str", set_routes);
  library.def("_route_settings() -> str[]", setting_names);
}

}  // namespace torchops
