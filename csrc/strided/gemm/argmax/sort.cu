#include <cub/device/device_radix_sort.cuh>

#include "strided/device/runtime.h"
#include "strided/gemm/argmax/gradient.h"

namespace strided::gemm::argmax {

size_t sort_entries(const Choices& choices, Entries& entries, Entries& spare, void* scratch, size_t bytes,
                    Stream stream) {
  cub::DoubleBuffer<uint32_t> chosen(entries.chosen, spare.chosen), numbers(entries.numbers, spare.numbers);
  check(cub::DeviceRadixSort::SortPairs(scratch, bytes, chosen, numbers, static_cast<int>(count(choices.results)), 0,
                                        log2_of(next_power_of_two(choices.y_rows() + 1)), stream),
        "sorting");
  if (chosen.Current() != entries.chosen) std::swap(entries.chosen, spare.chosen);
  if (numbers.Current() != entries.numbers) std::swap(entries.numbers, spare.numbers);
  return bytes;
}

}  // namespace strided::gemm::argmax
