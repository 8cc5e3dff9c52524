#include "tests/gpu/stand_in.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <utility>
#include <vector>

namespace tensord::cuda {

struct Copy {
  Address to;
  Address from;
  std::size_t size;
  bool is_from_host;
};

struct OpaqueStream {
  Context context;
  std::vector<Copy> waiting{};
};

/// There is one for each device.
struct OpaqueContext {
  std::uint32_t tag = 0;
  std::size_t capacity = 0;
  bool is_retained = false;
  /// An error that no later call recovers from.
  Result fault = kSuccess;
  OpaqueStream default_stream{this};
  std::vector<Stream> streams{&default_stream};
};

namespace {

constexpr Result kInvalidValue = 1;
constexpr Result kNotInitialised = 3;
constexpr Result kNoDevice = 100;
constexpr Result kInvalidDevice = 101;
constexpr Result kInvalidContext = 201;
constexpr Result kInvalidHandle = 400;
constexpr Result kIllegalAddress = 700;
constexpr std::size_t kGranule = 2 << 20;

/// An allocation's memfd has a lock that starts at its device's tag times this, and is as long as
/// it is. The lock lasts exactly as long as the memory, so /proc/locks is the device's account.
constexpr off_t kTagUnit = off_t{1} << 32;

struct Allocation {
  int file;
  std::size_t size;
  Context context;
  bool is_shareable;
};

struct Mapped {
  std::size_t size;
  std::byte* view;
  Context context;
  int access = 0;
  bool is_private = false;
};

struct State {
  std::recursive_mutex mutex;
  pid_t process = 0;
  std::deque<OpaqueContext> devices;
  Handle last_handle = 0;
  std::map<Handle, Allocation> allocations;
  std::map<Address, std::size_t> reserved;
  std::map<Address, Mapped> mapped;
  std::map<Address, std::size_t> pinned;
};

State& state = *new State;
thread_local std::array<Context, 8> contexts;
thread_local std::size_t depth = 0;

Context current() { return depth == 0 ? nullptr : contexts[depth - 1]; }
void* pointer(Address address) { return reinterpret_cast<void*>(address); }
Context device_at(int number) {
  return number >= 0 && number < std::ssize(state.devices) ? &state.devices[number] : nullptr;
}

void require(bool condition, const char* breach) {
  if (condition) return;
  std::fprintf(stderr, "stand-in for CUDA: %s\n", breach);
  std::abort();
}

/// Runs a call's body, if the driver has been started in this very process.
template <typename Body>
Result started(const Body& body) {
  if (state.process != getpid()) return kNotInitialised;
  const std::lock_guard lock(state.mutex);
  return body();
}

template <typename Body>
Result in_context(const Body& body) {
  return started([&] {
    return current() == nullptr           ? kInvalidContext
           : current()->fault != kSuccess ? current()->fault
                                          : body();
  });
}

template <typename Body>
Result of_device(int number, const Body& body) {
  return started([&] {
    return device_at(number) == nullptr ? kInvalidDevice : (body(*device_at(number)), kSuccess);
  });
}

/// The range in `map` that has all of those bytes.
template <typename Map, typename SizeOf>
auto containing(Map& map, Address address, std::size_t size, const SizeOf& size_of) {
  auto found = map.upper_bound(address);
  if (found == map.begin()) return map.end();
  --found;
  return address + size <= found->first + std::invoke(size_of, found->second) ? found : map.end();
}

std::byte* view_of(Address address, std::size_t size, int access, Context context) {
  const auto found = containing(state.mapped, address, size, &Mapped::size);
  if (found == state.mapped.end() || (found->second.access & access) != access ||
      (context != nullptr && found->second.context != context)) {
    return nullptr;
  }
  return found->second.view + (address - found->first);
}

Result drain(Stream stream) {
  for (const auto& [to, from, size, is_from_host] : std::exchange(stream->waiting, {})) {
    void* const target = view_of(to, size, kReadWrite, stream->context);
    const void* const source =
        is_from_host ? pointer(from) : view_of(from, size, kRead, stream->context);
    if (target == nullptr || source == nullptr) return stream->context->fault = kIllegalAddress;
    std::memcpy(target, source, size);
  }
  return kSuccess;
}

void require_unused(Address start, std::size_t size) {
  for (const OpaqueContext& device : state.devices) {
    for (const OpaqueStream* stream : device.streams) {
      for (const Copy& copy : stream->waiting) {
        require(copy.to - start >= size && copy.from - start >= size,
                "memory was freed while a copy was using it");
      }
    }
  }
}

Result enqueue(const Copy& copy, Stream stream) {
  if (stream == nullptr) stream = &current()->default_stream;
  if (std::ranges::count(current()->streams, stream) == 0) return kInvalidHandle;
  stream->waiting.push_back(copy);
  return kSuccess;
}

std::size_t free_on(const OpaqueContext& device) {
  std::map<std::string, std::size_t> sizes;  // By file, in case the list moves while it is read.
  std::ifstream locks("/proc/locks");
  for (std::string line; std::getline(locks, line);) {
    std::istringstream fields(line);
    std::string file;
    off_t first = 0;
    off_t last = 0;
    for (int i = 0; i < 6; ++i) fields >> file;
    if (fields >> first >> last && first == device.tag * kTagUnit) sizes[file] = last + 1 - first;
  }
  std::size_t free = device.capacity;
  for (const auto& [file, size] : sizes) free -= std::min(free, size);
  return free;
}

std::string name_for(const OpaqueContext& device) {
  return "stand-in-" + std::to_string(device.tag);
}

Result allocate(Handle* handle, std::size_t size, Context device, bool is_shareable) {
  if (size > free_on(*device)) return kOutOfMemory;
  const int file = memfd_create(name_for(*device).c_str(), MFD_CLOEXEC);
  struct flock lock {};
  lock.l_type = F_RDLCK;
  lock.l_start = device->tag * kTagUnit;
  lock.l_len = static_cast<off_t>(size);
  require(ftruncate(file, lock.l_len) == 0 && fcntl(file, F_OFD_SETLK, &lock) == 0,
          "cannot make memory");
  state.allocations[*handle = ++state.last_handle] = {file, size, device, is_shareable};
  return kSuccess;
}

Result unmap(Address address, std::size_t size, bool is_private) {
  const auto found = state.mapped.find(address);
  if (found == state.mapped.end() || found->second.size != size ||
      found->second.is_private != is_private)
    return kInvalidValue;
  require_unused(address, size);
  munmap(found->second.view, size);
  state.mapped.erase(found);
  return kSuccess;
}

void map(Address address, const Allocation& memory) {
  void* const view = mmap(nullptr, memory.size, PROT_NONE, MAP_SHARED, memory.file, 0);
  state.mapped[address] = {memory.size, static_cast<std::byte*>(view), memory.context};
}

void set_access(Mapped& mapped, int access) {
  mapped.access = access;
  mprotect(mapped.view, mapped.size, access == kReadWrite ? PROT_READ | PROT_WRITE : PROT_READ);
}

bool is_valid(const Properties* wanted) {
  return wanted->type == kPinned && wanted->location.type == kOnDevice &&
         device_at(wanted->location.device) != nullptr && wanted->for_windows == nullptr &&
         wanted->flags == 0;
}

}  // namespace

Result cuInit(unsigned flags) {
  const std::lock_guard lock(state.mutex);
  if (flags != 0) return kInvalidValue;
  if (state.process != 0) return state.process == getpid() ? kSuccess : kNotInitialised;
  const char* const listed = std::getenv("STAND_IN_GPUS");
  std::istringstream devices(listed != nullptr ? listed : "");
  for (std::string name, size;
       std::getline(devices, name, ':') && std::getline(devices, size, ',');) {
    OpaqueContext& device = state.devices.emplace_back();
    device.tag = std::hash<std::string>()(name) % (1 << 30) + 1;
    device.capacity = std::stoull(size) << 20;
  }
  if (state.devices.empty()) return kNoDevice;
  state.process = getpid();
  return kSuccess;
}

Result cuGetErrorString(Result result, const char** text) {
  *text = result == kOutOfMemory ? "out of memory" : result == kNoDevice ? "no device" : nullptr;
  return *text != nullptr ? kSuccess : kInvalidValue;
}

Result cuDeviceGetCount(int* count) {
  return of_device(0, [&](auto& /*first*/) { *count = static_cast<int>(state.devices.size()); });
}

Result cuDeviceGet(int* device, int number) {
  return of_device(number, [&](auto& /*device*/) { *device = number; });
}

Result cuDeviceGetUuid_v2(Uuid* uuid, int number) {
  return of_device(number, [&](auto& device) {
    std::memcpy((*uuid = {}).data(), &device.tag, sizeof(device.tag));
  });
}

Result cuDeviceGetAttribute(int* value, int attribute, int number) {
  return of_device(number,
                   [&](auto& /*device*/) { *value = attribute == kHasDescriptors ? 1 : 0; });
}

Result cuDeviceTotalMem_v2(std::size_t* bytes, int number) {
  return of_device(number, [&](auto& device) { *bytes = device.capacity; });
}

Result cuDevicePrimaryCtxRetain(Context* context, int number) {
  return of_device(number, [&](auto& device) { (*context = &device)->is_retained = true; });
}

Result cuCtxPushCurrent_v2(Context context) {
  return started([&] {
    if (context == nullptr || !context->is_retained) return kInvalidContext;
    require(depth < contexts.size(), "contexts were pushed and never popped");
    contexts[depth++] = context;
    return kSuccess;
  });
}

Result cuCtxPopCurrent_v2(Context* context) {
  return started(
      [&] { return depth == 0 ? kInvalidContext : (*context = contexts[--depth], kSuccess); });
}

Result cuCtxSynchronize() {
  return in_context([] {
    for (Stream stream : current()->streams) drain(stream);
    return current()->fault;
  });
}

Result cuStreamCreate(Stream* stream, unsigned /*flags*/) {
  return in_context([&] {
    current()->streams.push_back(*stream = new OpaqueStream{current()});
    return kSuccess;
  });
}

Result cuStreamSynchronize(Stream stream) {
  return in_context([&] {
    return std::ranges::count(current()->streams, stream) == 0 ? kInvalidHandle : drain(stream);
  });
}

Result cuStreamDestroy_v2(Stream stream) {
  return in_context([&] {
    if (std::erase(current()->streams, stream) == 0) return kInvalidHandle;
    return drain(std::unique_ptr<OpaqueStream>(stream).get());
  });
}

Result cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return in_context([&] {
    *free = free_on(*current());
    *total = current()->capacity;
    return kSuccess;
  });
}

Result cuMemAlloc_v2(Address* address, std::size_t size) {
  return in_context([&] {
    Handle handle = 0;
    if (const Result result = size == 0 ? kInvalidValue : allocate(&handle, size, current(), false))
      return result;
    cuMemAddressReserve(address, (size + kGranule - 1) / kGranule * kGranule, 0, 0, 0);
    map(*address, state.allocations.at(handle));
    state.mapped.at(*address).is_private = true;
    set_access(state.mapped.at(*address), kReadWrite);
    return cuMemRelease(handle);
  });
}

Result cuMemFree_v2(Address address) {
  return in_context([&] {
    if (!state.mapped.contains(address)) return kInvalidValue;
    if (const Result result = unmap(address, state.mapped.at(address).size, true)) return result;
    return cuMemAddressFree(address, state.reserved.at(address));
  });
}

Result cuMemHostAlloc(void** memory, std::size_t size, unsigned /*flags*/) {
  return in_context([&] {
    *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    state.pinned[reinterpret_cast<Address>(*memory)] = size;
    return kSuccess;
  });
}

Result cuMemFreeHost(void* memory) {
  return in_context([&] {
    const auto freed = state.pinned.extract(reinterpret_cast<Address>(memory));
    if (!freed) return kInvalidValue;
    require_unused(freed.key(), freed.mapped());
    munmap(memory, freed.mapped());
    return kSuccess;
  });
}

Result cuMemcpyHtoDAsync_v2(Address to, const void* memory, std::size_t size, Stream stream) {
  return in_context([&] {
    const auto from = reinterpret_cast<Address>(memory);
    // CUDA would take it, but slowly, and the caller would wait.
    require(containing(state.pinned, from, size, std::identity()) != state.pinned.end(),
            "a copy's source is not pinned");
    return enqueue({to, from, size, true}, stream);
  });
}

Result cuMemcpyDtoDAsync_v2(Address to, Address from, std::size_t size, Stream stream) {
  return in_context([&] { return enqueue({to, from, size, false}, stream); });
}

Result cuMemGetAllocationGranularity(std::size_t* bytes, const Properties* wanted, int /*kind*/) {
  return in_context(
      [&] { return is_valid(wanted) ? (*bytes = kGranule, kSuccess) : kInvalidValue; });
}

Result cuMemCreate(Handle* handle, std::size_t size, const Properties* wanted,
                   std::uint64_t flags) {
  return in_context([&] {
    if (!is_valid(wanted) || size == 0 || size % kGranule != 0 || flags != 0) return kInvalidValue;
    return allocate(handle, size, device_at(wanted->location.device),
                    wanted->handle_types == kByDescriptor);
  });
}

Result cuMemRelease(Handle handle) {
  return in_context([&] {
    const auto released = state.allocations.extract(handle);
    require(!released.empty(), "a handle was released that is not valid");
    close(released.mapped().file);
    return kSuccess;
  });
}

Result cuMemExportToShareableHandle(void* out, Handle handle, int type, std::uint64_t flags) {
  return in_context([&] {
    const auto found = state.allocations.find(handle);
    if (found == state.allocations.end() || !found->second.is_shareable || type != kByDescriptor ||
        flags != 0)
      return kInvalidValue;
    *static_cast<int*>(out) = dup(found->second.file);
    return kSuccess;
  });
}

Result cuMemImportFromShareableHandle(Handle* handle, void* shared, int type) {
  return in_context([&] {
    const auto file = static_cast<int>(reinterpret_cast<std::intptr_t>(shared));
    std::array<char, 64> name{};
    struct stat status {};
    if (type != kByDescriptor || fstat(file, &status) != 0 ||
        readlink(("/proc/self/fd/" + std::to_string(file)).c_str(), name.data(), name.size() - 1) <
            0) {
      return kInvalidValue;
    }
    for (OpaqueContext& device : state.devices) {
      if (name.data() != "/memfd:" + name_for(device) + " (deleted)") continue;
      state.allocations[*handle = ++state.last_handle] = {fcntl(file, F_DUPFD_CLOEXEC, 0),
                                                          static_cast<std::size_t>(status.st_size),
                                                          &device, false};
      return kSuccess;
    }
    return kInvalidDevice;
  });
}

Result cuMemAddressReserve(Address* address, std::size_t size, std::size_t alignment, Address hint,
                           std::uint64_t flags) {
  return in_context([&] {
    if (size == 0 || size % kGranule != 0 || alignment != 0 || hint != 0 || flags != 0)
      return kInvalidValue;
    *address = reinterpret_cast<Address>(
        mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    state.reserved[*address] = size;
    return kSuccess;
  });
}

Result cuMemAddressFree(Address address, std::size_t size) {
  return in_context([&] {
    const auto found = state.reserved.find(address);
    if (found == state.reserved.end() || found->second != size || state.mapped.contains(address))
      return kInvalidValue;
    munmap(pointer(address), size);
    state.reserved.erase(found);
    return kSuccess;
  });
}

Result cuMemMap(Address address, std::size_t size, std::size_t offset, Handle handle,
                std::uint64_t flags) {
  return in_context([&] {
    const auto found = state.allocations.find(handle);
    if (found == state.allocations.end() || size != found->second.size || offset != 0 ||
        flags != 0 ||
        containing(state.reserved, address, size, std::identity()) == state.reserved.end() ||
        state.mapped.contains(address)) {
      return kInvalidValue;
    }
    map(address, found->second);
    return kSuccess;
  });
}

Result cuMemUnmap(Address address, std::size_t size) {
  return in_context([&] { return unmap(address, size, false); });
}

Result cuMemSetAccess(Address address, std::size_t size, const Access* access, std::size_t count) {
  return in_context([&] {
    const auto found = state.mapped.find(address);
    if (found == state.mapped.end() || found->second.size != size || count != 1 ||
        access->location.type != kOnDevice ||
        device_at(access->location.device) != found->second.context) {
      return kInvalidValue;
    }
    set_access(found->second, access->flags);
    return kSuccess;
  });
}

std::byte* stand_in_view(Address address, std::size_t size) {
  const std::lock_guard lock(state.mutex);
  return view_of(address, size, kRead, nullptr);
}

}  // namespace tensord::cuda
