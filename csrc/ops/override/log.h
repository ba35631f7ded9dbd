// A tally of the calls that the override sees, for `compare` and `python -m torchops run`.
#pragma once

#include "ops/override/rules.h"

namespace torchops::override {

// Does nothing unless a log is open.
void log_call(const Rule& rule, Arguments arguments, const Verdict& verdict);

}  // namespace torchops::override
