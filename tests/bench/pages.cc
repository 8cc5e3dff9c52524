// Lets Python workers read their tensors exactly as the C++ worker does.
#include "tests/bench/measure.h"

/// `ranges` holds an address and a size for each of `count` tensors.
extern "C" TENSORD_API std::uint64_t read_ranges(const std::uintptr_t* ranges, std::size_t count,
                                                 bool whole) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const std::span bytes(reinterpret_cast<const std::byte*>(ranges[2 * i]), ranges[2 * i + 1]);
    if (whole)
      sum += tensord::test::digest(bytes);
    else
      tensord::test::touch(bytes);
  }
  return sum;
}
