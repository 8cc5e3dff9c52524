// libhdf5 may crash in its helper. The store must survive that, and anything that the helper says.
#include <cstddef>
#include <cstdint>

#include "store/format/hdf5/wire.h"
#include "tests/fuzz/read_all.h"

namespace {

template <typename Decode>
void attempt(Decode decode, std::string_view payload) try {
  decode(payload);
} catch (const tensord::Error&) {
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  tensord::test::read_all("hdf5", input);
  attempt(tensord::hdf5::decode_dataset, input);
  attempt(tensord::hdf5::decode_pair, input);
  attempt(tensord::hdf5::decode_query, input);
  return 0;
}
