// The fitted constants of the estimates. Hopper's are the only ones so far, and gemm/cost.h scales them to other GPUs.
#pragma once

#include <array>
#include <initializer_list>

namespace strided {

struct Profile {
#define STRIDED_FITTED(name, ...) \
  std::array<double, std::initializer_list<double>{__VA_ARGS__}.size()> name{__VA_ARGS__};
#include "strided/profiles/hopper.h"
#undef STRIDED_FITTED
};

const Profile& profile();

// Puts constants on trial in this thread, until it is called with null. Plans that are made meanwhile must not be kept.
void try_profile(const Profile* trial);

}  // namespace strided
