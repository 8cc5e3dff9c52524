// Tells which files are worth a look, so that an idle file needs none.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "store/os/fd.h"

namespace tensord {

/// Hears through inotify of writes, links and renames that are made on this host. Thread-safe. It
/// must be owned by a shared_ptr.
class Watcher : public std::enable_shared_from_this<Watcher> {
 public:
  class Watch;

  Watcher();

  /// It can wait on the file's mount.
  std::shared_ptr<Watch> watch(const Fd& file);

 private:
  void read_events();

  const Fd inotify_;
  std::mutex mutex_;
  std::map<int, Watch*> watches_;  ///< By inotify's number, which is one for each inode.
};

class Watcher::Watch : public std::enable_shared_from_this<Watch> {
 public:
  Watch(Watcher& watcher, int number) : watcher_(watcher.shared_from_this()), number_(number) {}
  ~Watch();

  /// Grows whenever the file may have changed. Where the kernel's limits allow no watch, it grows
  /// every few seconds.
  std::uint64_t events();

 private:
  friend Watcher;

  const std::shared_ptr<Watcher> watcher_;
  int number_;  ///< Negative if there is no watch.
  std::uint64_t events_ = 0;
};

}  // namespace tensord
