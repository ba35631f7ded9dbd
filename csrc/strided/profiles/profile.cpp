#include "strided/profiles/profile.h"

namespace strided {
namespace {

constexpr Profile kHopper{};
thread_local const Profile* on_trial = nullptr;

}  // namespace

const Profile& profile() { return on_trial != nullptr ? *on_trial : kHopper; }

void try_profile(const Profile* trial) { on_trial = trial; }

}  // namespace strided
