#include "store/os/fault_guard.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>

#include "store/base/fail.h"

namespace tensord {
namespace {

// A signal handler can take no lock, so the guarded ranges are a fixed table of atomics.
// `start` is set last and cleared first.
struct Slot {
  std::atomic<bool> taken;
  std::atomic<bool> faulted;
  std::atomic<std::uintptr_t> start;
  std::atomic<std::size_t> size;
};

std::array<Slot, 65536> slots;  // As many as a process has mappings by default.
struct sigaction previous_action;

void on_bus_error(int number, siginfo_t* fault, void* context) {
  const auto address = reinterpret_cast<std::uintptr_t>(fault->si_addr);
  for (Slot& slot : slots) {
    const std::uintptr_t start = slot.start;
    const std::size_t size = slot.size;
    if (start == 0 || address - start >= size || slot.start != start) continue;
    slot.faulted = true;
    // Not mmap, which a sanitiser wraps, and takes for a write that races with other readers.
    if (syscall(SYS_mmap, start, size, PROT_READ,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0L) != -1) {
      return;
    }
  }
  // Not ours: the program that embeds the store gets what it would have got without us.
  if ((previous_action.sa_flags & SA_SIGINFO) != 0) {
    return previous_action.sa_sigaction(number, fault, context);
  }
  sigaction(SIGBUS, &previous_action, nullptr);
  raise(SIGBUS);
}

void install_handler() {
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  if (sigaction(SIGBUS, &action, &previous_action) != 0) fail_system("cannot handle SIGBUS");
}

}  // namespace

FaultGuard::FaultGuard(std::span<const std::byte> mapping) {
  static std::once_flag installed;
  std::call_once(installed, install_handler);
  while (slots[slot_].taken || slots[slot_].taken.exchange(true)) {
    if (++slot_ == slots.size()) {
      fail(ErrorCode::limit, "{} files are mapped, the limit", slots.size());
    }
  }
  slots[slot_].faulted = false;
  slots[slot_].size = mapping.size();
  slots[slot_].start = reinterpret_cast<std::uintptr_t>(mapping.data());
}

FaultGuard::~FaultGuard() {
  slots[slot_].start = 0;
  slots[slot_].taken = false;
}

bool FaultGuard::faulted() const { return slots[slot_].faulted; }

}  // namespace tensord
