#include "store/format/hdf5/program/lzf_filter.h"

#include <algorithm>
#include <cerrno>
#include <climits>

#include "store/format/hdf5/program/handle.h"

extern "C" {
#include <lzf.h>
}

namespace tensord::hdf5 {
namespace {

constexpr H5Z_filter_t kLzf = 32000;

/// Replaces *buffer with what it holds, and returns that size, or zero on failure.
std::size_t decompress(unsigned flags, std::size_t count, const unsigned parameters[],
                       std::size_t bytes, std::size_t* capacity, void** buffer) {
  if ((flags & H5Z_FLAG_REVERSE) == 0 || bytes == 0) return 0;
  // The third parameter is the size of a chunk, but old writers left it out.
  std::size_t room = std::max<std::size_t>(count >= 3 ? parameters[2] : 0, bytes);
  for (errno = E2BIG; errno == E2BIG && room <= UINT_MAX; room *= 2) {
    void* out = H5allocate_memory(room, false);
    if (out == nullptr) return 0;
    if (const std::size_t size = lzf_decompress(*buffer, bytes, out, room)) {
      H5free_memory(std::exchange(*buffer, out));
      *capacity = room;
      return size;
    }
    const int cause = errno;
    H5free_memory(out);
    errno = cause;
  }
  return 0;
}

}  // namespace

void register_lzf_filter() {
  static constexpr H5Z_class2_t kFilter = {H5Z_CLASS_T_VERS, kLzf,    0,         1, "lzf",
                                           nullptr,          nullptr, decompress};
  checked(H5Zregister(&kFilter));
}

}  // namespace tensord::hdf5
