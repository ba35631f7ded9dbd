// What a forward pass leaves so that backward need not read x.
//
// nansum leaves one bit per element, in DENSE order, set for a NaN.
//
// An extremum leaves one word per result. Up to 64 elements, it is a mask of the positions that tie. Past that it
// packs their count, the first and the last, so x is read only between those two, and only if there are more.
// A word with no ties means a NaN result whose gradient is NaN.
//
// An extremum with indices leaves just those, as 64-bit words.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define STRIDED_SHARED __host__ __device__ __forceinline__
#else
#define STRIDED_SHARED inline
#endif

namespace strided::reduce {

constexpr int64_t kMaskLength = 64;

// What a record describes.
enum class Selection : uint8_t {
  not_nan,       // nansum
  equal,         // amax and amin: a NaN result equals nothing
  equal_or_nan,  // max and min: NaNs tie with one another
  first          // max and min with indices: the first of those
};

struct Ties {
  int64_t count = 0;
  int64_t first = 0, last = 0;  // bounds on their positions
};

class TieFormat {
 public:
  TieFormat() = default;
  explicit TieFormat(int64_t length, Selection selection = Selection::equal)
      : is_mask_(length <= kMaskLength), is_index_(selection == Selection::first), bytes_(is_index_ ? 8 : 1) {
    if (is_index_) return;
    while (bytes_ < 8 && int64_t{8} * bytes_ < length) bytes_ *= 2;
    while (length >> count_bits_ != 0) ++count_bits_;
    position_bits_ = (64 - count_bits_) / 2 < count_bits_ ? (64 - count_bits_) / 2 : count_bits_;
  }

  int bytes() const { return bytes_; }
  STRIDED_SHARED bool is_mask() const { return is_mask_; }

  STRIDED_SHARED bool is_index() const { return is_index_; }

  // The word that the other functions take for a stored index.
  STRIDED_SHARED uint64_t from_index(uint64_t index) const { return is_mask_ ? uint64_t{1} << index : index + 1; }

  // Past 2^21 elements the positions lose this many low bits.
  STRIDED_SHARED int coarseness() const { return count_bits_ - position_bits_; }

  // The positions have been made coarse already.
  STRIDED_SHARED uint64_t pack(uint64_t count, uint64_t first, uint64_t last) const {
    return count == 0 ? 0 : ((last << position_bits_ | first) << count_bits_) | count;
  }

  STRIDED_SHARED Ties unpack(uint64_t word) const {
    if (is_index_) return {1, static_cast<int64_t>(word - 1), static_cast<int64_t>(word - 1)};
    const uint64_t positions = word >> count_bits_;
    const auto first = static_cast<int64_t>(positions & ((uint64_t{1} << position_bits_) - 1));
    const auto last = static_cast<int64_t>(positions >> position_bits_);
    return {static_cast<int64_t>(word & ((uint64_t{1} << count_bits_) - 1)), first << coarseness(),
            ((last + 1) << coarseness()) - 1};
  }

  // Whether `first` and `last` are all of the ties.
  STRIDED_SHARED bool is_complete(const Ties& ties) const { return ties.count <= 2 && coarseness() == 0; }

  STRIDED_SHARED void store(void* record, int64_t index, uint64_t word) const {
    if (bytes_ == 1) static_cast<uint8_t*>(record)[index] = static_cast<uint8_t>(word);
    if (bytes_ == 2) static_cast<uint16_t*>(record)[index] = static_cast<uint16_t>(word);
    if (bytes_ == 4) static_cast<uint32_t*>(record)[index] = static_cast<uint32_t>(word);
    if (bytes_ == 8) static_cast<uint64_t*>(record)[index] = word;
  }

  // Returns read(the record as an array of its words).
  template <class Read>
  STRIDED_SHARED auto with_words(const void* record, Read read) const {
    if (bytes_ == 1) return read(static_cast<const uint8_t*>(record));
    if (bytes_ == 2) return read(static_cast<const uint16_t*>(record));
    if (bytes_ == 4) return read(static_cast<const uint32_t*>(record));
    return read(static_cast<const uint64_t*>(record));
  }

 private:
  bool is_mask_ = true, is_index_ = false;
  int bytes_ = 1, count_bits_ = 0, position_bits_ = 0;
};

// The memory of one pass. Which of these a pass uses, it says itself.
struct Buffers {
  const void* x = nullptr;
  void* out = nullptr;
  void* record = nullptr;
  const void* grad = nullptr;
  void* dx = nullptr;
  void* scratch = nullptr;
};

struct SumOptions {
  bool skips_nan = false;
  bool averages = false;
  bool wide_result = false;  // the result is in the accumulator type
};

}  // namespace strided::reduce
