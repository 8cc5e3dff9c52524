// The daemon's operator new and delete, which tell the thread's HeapMeter. The standard library
// passes the forms for arrays on to these. A sanitiser passes on nothing, so no other is left out.
#include <malloc.h>

#include <cstdlib>
#include <new>

#include "store/os/heap_meter.h"

namespace {

using tensord::HeapMeter;

/// With the word that the allocator keeps beside it.
std::size_t size_of(void* memory) { return malloc_usable_size(memory) + sizeof(std::size_t); }

void* metered(void* memory) {
  if (memory != nullptr &&
      (HeapMeter::current() == nullptr || HeapMeter::note_allocation(size_of(memory)))) {
    return memory;
  }
  std::free(memory);
  throw std::bad_alloc();
}

template <typename... Arguments>
void* new_or_null(Arguments... arguments) noexcept try {
  return operator new(arguments...);
} catch (const std::bad_alloc&) {
  return nullptr;
}

void release(void* memory) noexcept {
  if (memory != nullptr && HeapMeter::current() != nullptr)
    HeapMeter::note_release(size_of(memory));
  std::free(memory);
}

}  // namespace

void* operator new(std::size_t bytes) { return metered(std::malloc(bytes)); }

void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return metered(memalign(static_cast<std::size_t>(alignment), bytes));
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return new_or_null(bytes);
}

void* operator new(std::size_t bytes, std::align_val_t alignment,
                   const std::nothrow_t& /*tag*/) noexcept {
  return new_or_null(bytes, alignment);
}

void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { release(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { release(memory); }

void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  release(memory);
}

void operator delete(void* memory, const std::nothrow_t& /*tag*/) noexcept { release(memory); }

void operator delete(void* memory, std::align_val_t /*alignment*/,
                     const std::nothrow_t& /*tag*/) noexcept {
  release(memory);
}
