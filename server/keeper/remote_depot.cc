#include "server/keeper/remote_depot.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <sstream>

#include "proto/address.h"
#include "server/keeper/protocol.h"
#include "store/base/fail.h"
#include "store/os/frame.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

/// A poll that gives up after that long.
Poll patience_of(std::chrono::seconds time) {
  return [until = std::chrono::steady_clock::now() + time] {
    if (std::chrono::steady_clock::now() > until) throw Disconnected("it does not answer");
  };
}

}  // namespace

/// A connection to either.
class RemoteDepot::Line {
 public:
  explicit Line(Fd to_systemd) : socket_(std::move(to_systemd)) {
    if (!socket_) throw Disconnected("nothing listens at $NOTIFY_SOCKET");
  }

  /// Adds to `there` what the keeper has, also if it throws.
  Line(const std::string& path, bool with_files, std::vector<NamedFile>& there)
      : socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot create a socket"),
        channel_(socket_.get()) {
    // A daemon that has just been killed may take a moment to let go of its connection.
    const Poll poll = patience_of(3s);
    if (const int failure = connect_socket(socket_, path, poll))
      fail_system("cannot connect", failure);
    if (!keeper::is_trusted_peer(socket_.get()))
      fail(ErrorCode::permission_denied, "it is another user's");
    const auto greeting =
        with_files ? keeper::Greeting::wants_files : keeper::Greeting::wants_names;
    channel_->send({Frame::Kind::call, static_cast<std::uint8_t>(greeting)}, poll);
    for (Frame frame; (frame = channel_->receive(poll)).kind == Frame::Kind::reply;) {
      std::istringstream names{std::string(frame.message)};
      frame.descriptors.resize(kMaxDescriptors);
      for (Fd& file : frame.descriptors) {
        if (std::string name; std::getline(names, name, ':'))
          there.emplace_back(name, std::move(file));
      }
    }
  }

  void send(const std::string& notice, int file) {
    if (!channel_) {
      if (!send_notice(socket_, notice, file)) fail_system("cannot send to it");
      return;
    }
    Frame frame{Frame::Kind::call, 0, notice};
    if (file >= 0) frame.descriptors.push_back(Fd::duplicate(file));
    channel_->send(frame, patience_of(1s));
  }

  bool has_hung_up() const {
    pollfd watched{socket_.get(), 0, 0};
    return poll(&watched, 1, 0) > 0;
  }

 private:
  Fd socket_;
  std::optional<FrameChannel> channel_;
};

RemoteDepot::RemoteDepot(std::string keeper_socket, Report report)
    : keeper_socket_(std::move(keeper_socket)), report_(std::move(report)) {}

RemoteDepot::~RemoteDepot() = default;

void RemoteDepot::note_trouble(const std::string& trouble) {
  if (!trouble.empty()) line_.reset();
  if (std::exchange(is_in_trouble_, !trouble.empty()) == trouble.empty()) report_(trouble);
}

std::unique_ptr<RemoteDepot::Line> RemoteDepot::connect(std::vector<NamedFile>& there,
                                                        bool with_files) try {
  return keeper_socket_.empty() ? std::make_unique<Line>(connect_to_systemd())
                                : std::make_unique<Line>(keeper_socket_, with_files, there);
} catch (const Error& error) {
  const std::lock_guard lock(mutex_);
  note_trouble(error.what());
  return nullptr;
}

std::vector<Deposited> RemoteDepot::collect(std::vector<NamedFile> handed) {
  std::unique_ptr<Line> line = connect(handed, /*with_files=*/true);
  std::vector<Deposited> all;
  const std::lock_guard lock(mutex_);
  line_ = std::move(line);
  for (auto& [name, file] : handed) {
    if (!entries_.contains(name)) all.push_back(enter(name, std::move(file), /*is_stored=*/true));
  }
  return all;
}

Deposited RemoteDepot::enter(const std::string& name, Fd file, bool is_stored) {
  entries_[name] = {file.get(), is_stored};
  return {std::move(file),
          {nullptr, [self = shared_from_this(), name](void* /*none*/) { self->withdraw(name); }},
          name};
}

bool RemoteDepot::send(const std::string& notice, int file) try {
  if (line_) line_->send(notice, file);
  return line_ != nullptr;
} catch (const Error& error) {
  note_trouble(error.what());
  return false;
}

Deposited RemoteDepot::deposit(Fd file) {
  const std::lock_guard lock(mutex_);
  // systemd hands all names back in one variable, which may not pass 128 KiB. So they are short.
  std::string name;
  do {
    name = fmt::format("{:x}", next_name_++ % 0x100000);
  } while (entries_.contains(name) || unwanted_.contains(name));
  const bool is_stored = send(std::string(keeper::kStore) + name, file.get());
  return enter(name, std::move(file), is_stored);
}

void RemoteDepot::withdraw(const std::string& name) {
  std::unique_lock lock(mutex_);
  const Entry entry = entries_.extract(name).mapped();
  if (!entry.is_stored) return;
  if (!send(std::string(keeper::kRemove) + name)) return void(unwanted_.insert(name));
  // The ledger lends this memory again at once, so it must be free by then.
  std::array<int, 2> ends{};
  struct stat status {};
  // A GPU's memory is a device, which tells no size.
  const bool is_small =
      fstat(entry.descriptor, &status) == 0 && S_ISREG(status.st_mode) && status.st_size < 1 << 20;
  if (is_small || pipe2(ends.data(), O_CLOEXEC) != 0) return;
  const Fd ours(ends[0]);
  if (!send(std::string(keeper::kBarrier), Fd(ends[1]).get())) return;
  lock.unlock();
  pollfd closed{ours.get(), 0, 0};
  if (TEMP_FAILURE_RETRY(poll(&closed, 1, 1000)) > 0) return;
  lock.lock();
  note_trouble("it does not answer");
}

void RemoteDepot::mend() {
  std::unique_lock lock(mutex_);
  if (line_ && line_->has_hung_up()) note_trouble("it has stopped");
  if (line_ || is_closed_) return;
  lock.unlock();
  std::vector<NamedFile> there;
  std::unique_ptr<Line> line = connect(there, /*with_files=*/false);
  lock.lock();
  if (!line || is_closed_) return;
  line_ = std::move(line);
  // systemd cannot be asked what it has, but it does not forget.
  if (!keeper_socket_.empty()) {
    unwanted_.clear();
    for (const NamedFile& each : there) unwanted_.insert(each.first);
    for (auto& [name, entry] : entries_)
      entry.is_stored = entry.is_stored && unwanted_.erase(name) > 0;
  }
  std::erase_if(unwanted_,
                [&](const std::string& name) { return send(std::string(keeper::kRemove) + name); });
  for (auto& [name, entry] : entries_) {
    if (!entry.is_stored)
      entry.is_stored = send(std::string(keeper::kStore) + name, entry.descriptor);
  }
  if (line_) note_trouble("");
}

bool RemoteDepot::is_reachable() const {
  const std::lock_guard lock(mutex_);
  return line_ != nullptr;
}

void RemoteDepot::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  line_.reset();
}

}  // namespace tensord
