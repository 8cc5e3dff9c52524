// Reads run on threads of their own, one for each read in flight, so a hung mount stalls only the
// requests that wait for its pages. Pins are destroyed outside the lock, because they take it and
// may close their file.

#include "store/source/staging.h"

#include <sys/mman.h>

#include <algorithm>
#include <thread>

#include "store/base/fail.h"
#include "store/source/depth.h"

namespace tensord {
namespace {

/// The kernel splits a read of this size into enough requests, in order, to fill a network link.
constexpr std::uint64_t kLargeRead = 32 << 20;
constexpr std::chrono::seconds kLingerTime{2};

struct Page {
  enum class State { queued, reading, arrived, failed };

  State state = State::queued;
  std::size_t pins = 0;
};

}  // namespace

struct Staging::Device {
  struct Wanted {
    std::weak_ptr<Area> area;
    std::uint64_t offset;
  };

  Depth depth;
  std::optional<StorageKind> kind{};
  /// Pages in the order in which they were pinned. Some may have been read or let go since.
  std::deque<Wanted> queue{};
  std::size_t reads = 0;
  std::uint64_t bytes = 0;
};

/// The pages of one file.
struct Staging::Area {
  /// Pins and reads keep the file open, so it is there whenever a page is.
  std::weak_ptr<const MappedFile> file;
  std::shared_ptr<Device> device;
  std::shared_ptr<std::byte> memory;
  std::map<std::uint64_t, Page> pages{};  ///< By offset.
  std::exception_ptr failure{};           ///< Why the last read that failed did.
  std::condition_variable read_ended{};

  bool is_queued(std::uint64_t offset) const {
    const auto page = pages.find(offset);
    return page != pages.end() && page->second.state == Page::State::queued;
  }
};

Staging::Pin::Pin(std::shared_ptr<Staging> staging, std::shared_ptr<Area> area, Extent pages)
    : staging_(std::move(staging)), file_(area->file), area_(std::move(area)), pages_(pages) {}

Staging::Pin::~Pin() {
  const Lock lock(staging_->mutex_);
  staging_->release(*area_, pages_);
}

Bytes Staging::Pin::bytes() const { return {area_->memory.get(), file_->bytes().size()}; }

bool Staging::Pin::has_arrived(std::chrono::milliseconds patience) const {
  const auto is_done = [&] {
    for (std::uint64_t offset = pages_.begin; offset < pages_.end; offset += kHugePage) {
      const Page::State state = area_->pages.at(offset).state;
      if (state == Page::State::failed) std::rethrow_exception(area_->failure);
      if (state != Page::State::arrived) return false;
    }
    return true;
  };
  Lock lock(staging_->mutex_);
  return patience.count() == 0 ? is_done() : area_->read_ended.wait_for(lock, patience, is_done);
}

Staging::Staging(std::uint64_t limit)
    : limit_(limit),
      read_bytes_(std::clamp(round_down(limit / 4, kHugePage), kHugePage, kLargeRead)) {}

std::uint64_t Staging::lead(const MappedFile& file) const {
  const Lock lock(mutex_);
  const auto found = devices_.find(file.stamp().device);
  const auto device = found == devices_.end() ? nullptr : found->second.lock();
  return std::min((device ? 2 * device->depth.bytes() : read_bytes_) + read_bytes_, limit_ * 3 / 4);
}

bool Staging::has(const MappedFile& file, std::uint64_t offset) const {
  const Lock lock(mutex_);
  const auto found = areas_.find(file.id());
  const auto area = found == areas_.end() ? nullptr : found->second.lock();
  return area && area->pages.contains(round_down(offset, kHugePage));
}

std::shared_ptr<Staging::Area> Staging::area_of(const File& file) {
  if (auto area = areas_[file->id()].lock()) return area;
  std::shared_ptr<Device> device = devices_[file->stamp().device].lock();
  if (!device) device = std::make_shared<Device>(Device{{read_bytes_, limit_ / 2}});
  devices_[file->stamp().device] = device;
  std::shared_ptr<Area> area(
      new Area{file, device, reserve_private(round_up(file->bytes().size(), kHugePage))});
  areas_[file->id()] = area;
  areas_.prune();
  devices_.prune();
  return area;
}

std::shared_ptr<Staging::Pin> Staging::pin(const File& file, Extent extent) {
  const Extent pages{round_down(extent.begin, kHugePage), round_up(extent.end, kHugePage)};
  const Lock lock(mutex_);
  std::shared_ptr<Area> area;
  try {
    area = area_of(file);
  } catch (const Error&) {
    return nullptr;  // The host forbids overcommitting, or limits the address space.
  }
  const auto present =
      std::distance(area->pages.lower_bound(pages.begin), area->pages.lower_bound(pages.end));
  if (!reservation_.try_grow(bytes_amount(pages.size() - present * kHugePage))) return nullptr;
  for (std::uint64_t offset = pages.begin; offset < pages.end; offset += kHugePage) {
    const auto [page, is_new] = area->pages.try_emplace(offset);
    ++page->second.pins;
    bytes_ += is_new ? kHugePage : 0;
    if (!is_new && page->second.state != Page::State::failed) continue;
    page->second.state = Page::State::queued;
    area->device->queue.push_back({area, offset});
  }
  return std::shared_ptr<Pin>(new Pin(shared_from_this(), std::move(area), pages));
}

// The memory is freed under the lock, or it could be freed under a new read of the same page.
void Staging::release(Area& area, Extent pages) {
  for (std::uint64_t offset = pages.begin; offset < pages.end; offset += kHugePage) {
    const auto page = area.pages.find(offset);
    if (--page->second.pins > 0) continue;
    if (page->second.state != Page::State::queued) {
      madvise(area.memory.get() + offset, kHugePage, MADV_DONTNEED);
    }
    area.pages.erase(page);
    bytes_ -= kHugePage;
    reservation_.shrink(bytes_amount(kHugePage));
  }
}

/// Drops from the front of the queue the pages that no longer need reading.
bool Staging::has_queued(Device& device) {
  for (; !device.queue.empty(); device.queue.pop_front()) {
    const auto& [weak, offset] = device.queue.front();
    if (const auto area = weak.lock(); area && area->is_queued(offset)) return true;
  }
  return false;
}

/// Takes the first page in the queue, with the queued pages that follow it in its file, whoever
/// pinned them. So ranks that each want a part of every tensor are served by one sweep.
Staging::Read Staging::next_read(Device& device) {
  const auto& [weak, offset] = device.queue.front();
  const std::shared_ptr<Area> area = weak.lock();
  Read read{File(area->file), area, {offset, offset}};
  // With no round trip to hide, several smaller reads keep the device and the decoders busier.
  const bool is_fast = device.kind == StorageKind::near && device.depth.bytes() > read_bytes_;
  const std::uint64_t most = is_fast ? read_bytes_ / 4 : read_bytes_;
  for (; read.pages.size() < most && read.area->is_queued(read.pages.end);
       read.pages.end += kHugePage) {
    Page& page = read.area->pages[read.pages.end];
    page.state = Page::State::reading;
    ++page.pins;
  }
  return read;
}

void Staging::start() {
  const Lock lock(mutex_);
  for (const auto& [number, weak] : devices_) {
    if (const auto device = weak.lock()) dispatch(device);
  }
}

void Staging::dispatch(const std::shared_ptr<Device>& device) {
  while (device->depth.admits(device->reads, device->bytes) && has_queued(*device)) {
    // The first is made in any case, because nothing else would start it later.
    if (device->reads > 0 && !reservation_.try_grow(descriptors_amount(1))) return;
    const Read read = next_read(*device);
    try {
      std::thread(&Staging::perform, shared_from_this(), device, read).detach();
      ++device->reads;
      device->bytes += read.pages.size();
    } catch (const std::system_error&) {
      if (device->reads > 0) reservation_.shrink(descriptors_amount(1));
      settle(read, std::current_exception());
    }
  }
}

void Staging::settle(const Read& read, const std::exception_ptr& failure) {
  Area& area = *read.area;
  if (failure) area.failure = failure;
  for (std::uint64_t offset = read.pages.begin; offset < read.pages.end; offset += kHugePage) {
    area.pages.at(offset).state = failure ? Page::State::failed : Page::State::arrived;
  }
  release(area, read.pages);
  area.read_ended.notify_all();
}

/// A device's first read is alone in flight, and probes it.
StorageKind Staging::kind_of(const std::shared_ptr<Device>& device, const Read& read) {
  if (const Lock lock(mutex_); device->kind) return *device->kind;
  const StorageKind kind = probe_storage(*read.file, read.pages.begin);
  const Lock lock(mutex_);
  device->kind = kind;
  if (kind != StorageKind::near) device->depth.allow_parallel();
  dispatch(device);
  return kind;
}

void Staging::perform(const std::shared_ptr<Device>& device, const Read& read) {
  const Area& area = *read.area;
  auto began = Clock::now();
  std::exception_ptr failure;
  try {
    const StorageKind kind = kind_of(device, read);
    began = Clock::now();
    read_uncached(*read.file, kind, read.pages.begin,
                  {area.memory.get() + read.pages.begin, read.pages.size()});
  } catch (const std::exception&) {
    failure = std::current_exception();
  }

  const Lock lock(mutex_);
  settle(read, failure);
  const std::uint64_t size = std::min(read.pages.end, read.file->bytes().size()) - read.pages.begin;
  if (!failure) device->depth.note_read(size, began, Clock::now(), has_queued(*device));
  if (--device->reads > 0) reservation_.shrink(descriptors_amount(1));
  device->bytes -= read.pages.size();
  dispatch(device);
}

void Staging::end_oldest_lingering(Lock& lock) {
  std::shared_ptr<Pin> oldest = std::move(lingering_.front().pin);
  lingering_.pop_front();
  lock.unlock();
  oldest.reset();
  lock.lock();
}

bool Staging::make_room(std::uint64_t bytes) {
  const std::uint64_t free = ledger().room(Expense::read_ahead);
  Lock lock(mutex_);
  const std::uint64_t most = std::min(limit_, bytes_ + free);
  while (bytes_ + bytes > most && !lingering_.empty()) end_oldest_lingering(lock);
  return bytes_ + bytes <= most;
}

Amount Staging::reclaim(Amount wanted, bool is_trial) {
  // Pages are given back within moments, so the ledger counts on them already.
  if (is_trial) return {};
  Lock lock(mutex_);
  const std::int64_t before = reservation_.amount().bytes;
  Amount freed;
  while (freed.bytes < wanted.bytes && !lingering_.empty()) {
    end_oldest_lingering(lock);
    freed.bytes = std::max<std::int64_t>(before - reservation_.amount().bytes, 0);
  }
  return freed;
}

void Staging::linger(std::shared_ptr<Pin> pin) {
  const Lock lock(mutex_);
  if (!is_expiring_) std::thread(&Staging::expire, shared_from_this()).detach();
  is_expiring_ = true;
  lingering_.push_back({std::move(pin), Clock::now() + kLingerTime});
}

void Staging::expire() {
  Lock lock(mutex_);
  while (!lingering_.empty()) {
    if (const auto until = lingering_.front().until; until > Clock::now()) {
      lock.unlock();
      std::this_thread::sleep_until(until);
      lock.lock();
    } else {
      end_oldest_lingering(lock);
    }
  }
  is_expiring_ = false;
}

void Staging::forget(Files files) {
  std::vector<std::shared_ptr<Pin>> ended;
  const Lock lock(mutex_);
  for (Lingering& each : lingering_) {
    if (std::ranges::count(files, each.pin->file_) > 0) ended.push_back(std::move(each.pin));
  }
  std::erase_if(lingering_, [](const Lingering& each) { return !each.pin; });
}

}  // namespace tensord
