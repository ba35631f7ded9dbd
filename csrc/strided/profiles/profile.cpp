#include "strided/profiles/profile.h"

#include <array>

namespace strided {
namespace {

constexpr std::array kNames{"turing", "ampere", "ada", "hopper", "blackwell", "blackwell_rtx", "other"};
static_assert(kNames.size() == static_cast<size_t>(Architecture::other) + 1);

const Profile*& profile_of(Architecture architecture) {
  static std::array<const Profile*, kNames.size()> profiles{};
  return profiles[static_cast<size_t>(architecture)];
}

}  // namespace

ProfileRegistration::ProfileRegistration(Architecture architecture, const Profile& profile) noexcept {
  profile_of(architecture) = &profile;
}

const char* name_of(Architecture architecture) { return kNames.at(static_cast<size_t>(architecture)); }

bool Target::is_profiled() const { return profile_of(architecture) != nullptr; }

const Profile& Target::profile() const {
  if (trial_profile != nullptr) return *trial_profile;
  return *profile_of(is_profiled() ? architecture : Architecture::hopper);
}

}  // namespace strided
