// What every planner is told about element types and the machine, and what it reports back.
#pragma once

#include <cstdint>
#include <string>

namespace strided {

enum class Dtype : uint8_t { f16, bf16, f32, f64, c64, c128, i32, i64 };

constexpr bool is_half(Dtype t) { return t == Dtype::f16 || t == Dtype::bf16; }
constexpr bool is_complex(Dtype t) { return t == Dtype::c64 || t == Dtype::c128; }
constexpr bool is_double(Dtype t) { return t == Dtype::f64 || t == Dtype::c128; }
constexpr Dtype accumulator(Dtype t) { return is_half(t) ? Dtype::f32 : t; }

constexpr int64_t size_of(Dtype t) {
  constexpr int64_t sizes[] = {2, 2, 4, 8, 8, 16, 4, 8};
  return sizes[static_cast<int>(t)];
}

// Which routes a planner may choose from.
enum class Routes : uint8_t {
  all,
  without,   // all but the named one
  only,      // the named one wherever it applies, and elsewhere as `vendor`
  vendor,    // BLAS wherever it can express the problem
  kernels,   // our kernels wherever they can
  reference  // only the plain route
};

// GPUs of one architecture share a profile. Blackwell's consumer parts have other tensor cores than its B200.
enum class Architecture : uint8_t { turing, ampere, ada, hopper, blackwell, blackwell_rtx, other };

constexpr Architecture architecture_of(int capability) {
  if (capability == 75) return Architecture::turing;
  if (capability == 89) return Architecture::ada;
  if (capability / 10 == 8) return Architecture::ampere;
  if (capability / 10 == 9) return Architecture::hopper;
  if (capability / 10 == 10 || capability / 10 == 11) return Architecture::blackwell;
  return capability / 10 == 12 ? Architecture::blackwell_rtx : Architecture::other;
}

struct Profile;

// The defaults are an H100's, which is what plans are made for when no GPU is present.
struct Target {
  int processors = 132;           // multiprocessors, or CPU threads
  int capability = 90;            // the lower of the GPU's and that which its kernels were compiled for
  int shared_bytes = 227 * 1024;  // the most that a block can have
  int megahertz = 1980;
  int gigabytes_per_second = 3352;
  int l2_megabytes = 50;
  int fp64_per_cycle = 128;  // a multiprocessor's multiply-adds, on its tensor cores if it has any for fp64
  bool wgmma = true;         // its kernels were compiled for sm_90a
  Architecture architecture = Architecture::hopper;
  bool cuda = true;

  Routes routes = Routes::all;
  const void* named = nullptr;  // a Route
  bool tf32 = false;
  bool split_k = true;  // a product's sum may be split among blocks
  // Constants that calibration is trying in place of the architecture's. Plans that are made with them must not be
  // kept.
  const Profile* trial_profile = nullptr;

  // The constants of the estimates, from profiles/. An architecture that has none of its own borrows Hopper's.
  const Profile& profile() const;
  bool is_profiled() const;

  bool chooses() const { return routes == Routes::all || routes == Routes::without; }

  Target forcing(const void* route) const {
    Target forced = *this;
    forced.routes = Routes::only;
    forced.named = route;
    return forced;
  }
};

// A plan, as told to a person.
struct Summary {
  std::string route;
  std::string detail;
  int64_t copied_bytes = 0;
  int64_t scratch_bytes = 0;
  int64_t shared_bytes = 0;
};

}  // namespace strided
