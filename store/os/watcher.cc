#include "store/os/watcher.h"

#include <sys/inotify.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <span>

namespace tensord {

Watcher::Watcher() : inotify_(inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) {}

std::shared_ptr<Watcher::Watch> Watcher::watch(const Fd& file) {
  const int number = inotify_add_watch(inotify_.get(), file.proc_path().c_str(),
                                       IN_MODIFY | IN_ATTRIB | IN_MOVE_SELF);
  if (number < 0) return std::make_shared<Watch>(*this, -1);
  const std::lock_guard lock(mutex_);
  Watch*& known = watches_[number];
  if (known != nullptr) {
    if (auto shared = known->weak_from_this().lock()) return shared;
    known->number_ = -1;  // It is being destroyed, and must leave the watch to its successor.
  }
  auto watch = std::make_shared<Watch>(*this, number);
  known = watch.get();
  return watch;
}

void Watcher::read_events() {
  // Events about a file, unlike those about a folder, have no name and so one size.
  alignas(inotify_event) std::array<std::byte, 256 * sizeof(inotify_event)> buffer;
  for (ssize_t size = 0; (size = read(inotify_.get(), buffer.data(), buffer.size())) > 0;) {
    for (const inotify_event& event : std::span(
             reinterpret_cast<const inotify_event*>(buffer.data()), size / sizeof(inotify_event))) {
      if ((event.mask & IN_Q_OVERFLOW) != 0) {
        for (const auto& [number, watch] : watches_) ++watch->events_;
      } else if (const auto found = watches_.find(event.wd); found != watches_.end()) {
        ++found->second->events_;
        if ((event.mask & IN_IGNORED) != 0) watches_.extract(found).mapped()->number_ = -1;
      }
    }
  }
}

Watcher::Watch::~Watch() {
  const std::lock_guard lock(watcher_->mutex_);
  if (watcher_->watches_.erase(number_) > 0) inotify_rm_watch(watcher_->inotify_.get(), number_);
}

std::uint64_t Watcher::Watch::events() {
  const std::lock_guard lock(watcher_->mutex_);
  if (number_ >= 0) watcher_->read_events();
  if (number_ >= 0) return events_;
  return events_ + std::chrono::steady_clock::now().time_since_epoch() / std::chrono::seconds(5);
}

}  // namespace tensord
