// Built once for each format.
#include <cstddef>
#include <cstdint>

#include "tests/fuzz/read_all.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tensord::test::read_all(TENSORD_FORMAT, {reinterpret_cast<const char*>(data), size});
  return 0;
}
