// The part of CUDA's driver interface that tensord uses. The library is loaded at run time, so the
// build needs no toolkit. A test compares all of this with cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "tensord/error.h"

namespace tensord {

/// A GPU has failed or is full. Main memory may do in its place.
class GpuError : public Error {
 public:
  using Error::Error;
};

namespace cuda {

using Result = int;
using Address = std::uint64_t;
using Handle = std::uint64_t;
using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Uuid = std::array<std::uint8_t, 16>;

inline constexpr Result kSuccess = 0;
inline constexpr Result kOutOfMemory = 2;
inline constexpr int kHasDescriptors = 103;
inline constexpr int kByDescriptor = 1;
inline constexpr int kMinimumGranularity = 0;
inline constexpr unsigned kNonBlocking = 1;
inline constexpr int kPinned = 1;
inline constexpr int kOnDevice = 1;
inline constexpr int kRead = 1;
inline constexpr int kReadWrite = 3;

struct Location {
  int type;
  int device;
};

struct Properties {
  int type;
  int handle_types;
  Location location;
  void* for_windows = nullptr;
  std::uint64_t flags = 0;
};

struct Access {
  Location location;
  int flags;
};

// clang-format off
#define TENSORD_CUDA_CALLS(CALL)                                                               \
  CALL(cuInit, unsigned)                                                                       \
  CALL(cuGetErrorString, Result, const char**)                                                 \
  CALL(cuDeviceGetCount, int*)                                                                 \
  CALL(cuDeviceGet, int*, int)                                                                 \
  CALL(cuDeviceGetUuid_v2, Uuid*, int)                                                         \
  CALL(cuDeviceGetAttribute, int*, int, int)                                                   \
  CALL(cuDeviceTotalMem_v2, std::size_t*, int)                                                 \
  CALL(cuDevicePrimaryCtxRetain, Context*, int)                                                \
  CALL(cuCtxPushCurrent_v2, Context)                                                           \
  CALL(cuCtxPopCurrent_v2, Context*)                                                           \
  CALL(cuCtxSynchronize, void)                                                                 \
  CALL(cuStreamCreate, Stream*, unsigned)                                                      \
  CALL(cuStreamSynchronize, Stream)                                                            \
  CALL(cuStreamDestroy_v2, Stream)                                                             \
  CALL(cuMemGetInfo_v2, std::size_t*, std::size_t*)                                            \
  CALL(cuMemAlloc_v2, Address*, std::size_t)                                                   \
  CALL(cuMemFree_v2, Address)                                                                  \
  CALL(cuMemHostAlloc, void**, std::size_t, unsigned)                                          \
  CALL(cuMemFreeHost, void*)                                                                   \
  CALL(cuMemcpyHtoDAsync_v2, Address, const void*, std::size_t, Stream)                        \
  CALL(cuMemcpyDtoDAsync_v2, Address, Address, std::size_t, Stream)                            \
  CALL(cuMemGetAllocationGranularity, std::size_t*, const Properties*, int)                    \
  CALL(cuMemCreate, Handle*, std::size_t, const Properties*, std::uint64_t)                    \
  CALL(cuMemRelease, Handle)                                                                   \
  CALL(cuMemExportToShareableHandle, void*, Handle, int, std::uint64_t)                        \
  CALL(cuMemImportFromShareableHandle, Handle*, void*, int)                                    \
  CALL(cuMemAddressReserve, Address*, std::size_t, std::size_t, Address, std::uint64_t)        \
  CALL(cuMemAddressFree, Address, std::size_t)                                                 \
  CALL(cuMemMap, Address, std::size_t, std::size_t, Handle, std::uint64_t)                     \
  CALL(cuMemUnmap, Address, std::size_t)                                                       \
  CALL(cuMemSetAccess, Address, std::size_t, const Access*, std::size_t)
// clang-format on

struct Driver {
#define TENSORD_POINTER(name, ...) \
  Result (*name)(__VA_ARGS__);  // NOLINT(bugprone-macro-parentheses)
  TENSORD_CUDA_CALLS(TENSORD_POINTER)
#undef TENSORD_POINTER
};

/// Loads and starts it on first use. Throws if there is none, and in a child that was forked since.
const Driver& driver();

/// Throws "`what`: the cause" unless the call has succeeded.
void check(Result result, std::string_view what);

}  // namespace cuda
}  // namespace tensord
