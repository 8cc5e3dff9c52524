#include "store/source/members.h"

#include <algorithm>
#include <atomic>

#include "store/base/fail.h"
#include "store/base/parallel.h"
#include "store/format/cursor.h"
#include "store/os/heap_meter.h"

namespace tensord {
namespace {

constexpr std::size_t kMaxFiles = 4096;
constexpr std::size_t kMaxThreads = 64;

/// Runs action(0) to action(count - 1), many at once. Of several failures, the first in that order
/// comes out.
void for_each_at_once(std::size_t count, const Poll& poll,
                      const std::function<void(std::size_t)>& action) {
  std::vector<std::exception_ptr> failures(count);
  std::atomic<std::size_t> failed = count;
  HeapMeter* const meter = HeapMeter::current();
  for_each_in_parallel(count, kMaxThreads, poll, [&](std::size_t i) {
    try {
      const HeapMeter::Scope metered(meter);
      if (i < failed) action(i);
    } catch (const Error&) {
      failures[i] = std::current_exception();
      failed = i;
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace

class Members::Opener final : public Siblings {
 public:
  Opener(Members& members, const Neighbourhood& folder) : members_(members), folder_(folder) {}

  Input add(const Member& member) { return put(reserve(1), member); }

  Input open(const std::string& name) override { return add(folder_.open(name)); }

  void open_each(std::span<const std::string> names, const ReadSibling& read) override {
    const std::size_t first = reserve(names.size());
    for_each_at_once(names.size(), thread_poll(),
                     [&](std::size_t i) { read(put(first + i, folder_.open(names[i])), i); });
  }

  QuantisationSettings quantisation(const std::string& subfolder) override {
    QuantisationSettings settings(folder_.config(subfolder));
    const std::lock_guard lock(mutex_);
    members_.settings_[subfolder] = settings.text;
    return settings;
  }

  Component component(const std::string& subfolder) override {
    Component chosen = folder_.component(subfolder);
    const std::lock_guard lock(mutex_);
    return members_.components_[subfolder] = std::move(chosen);
  }

  std::vector<Bytes> opened() const override {
    std::vector<Bytes> all;
    for (const auto& file : members_.files_) all.push_back(file->bytes());
    return all;
  }

 private:
  /// Returns the first of `count` new numbers.
  std::size_t reserve(std::size_t count) {
    const std::lock_guard lock(mutex_);
    const std::size_t first = members_.files_.size();
    check_limit(first + count, kMaxFiles, "files");
    members_.members_.resize(first + count);
    members_.files_.resize(first + count);
    return first;
  }

  Input put(std::size_t number, const Member& member) {
    const std::lock_guard lock(mutex_);
    members_.members_[number] = member;
    members_.files_[number] = member.file;
    return {member.name, member.file->bytes(), static_cast<std::uint32_t>(number),
            member.file->descriptor().get()};
  }

  Members& members_;
  const Neighbourhood& folder_;
  std::mutex mutex_;
};

Index Members::read_index(const Member& main, const Neighbourhood& folder, const Poll& poll) {
  Opener opener(*this, folder);
  std::optional<Index> index;
  HeapMeter meter;
  const auto read = [&] { index.emplace(tensord::read_index(opener.add(main), opener)); };
  checked([&] { meter.run(read); }, poll);
  index_memory_ = meter.keep();
  return std::move(*index);
}

void Members::checked(const std::function<void()>& read, const Poll& poll) const {
  const auto check_all = [&] {
    for_each_at_once(files_.size(), poll, [&](std::size_t i) {
      if (!files_[i]) return;  // It could not be opened.
      files_[i]->unmap({0, files_[i]->bytes().size()});
      files_[i]->check(Ask::server);
    });
  };
  try {
    read();
  } catch (const Error&) {
    check_all();
    throw;
  }
  check_all();
}

bool Members::are(const Member& main, const Neighbourhood& folder, const Poll& poll) const {
  std::atomic<bool> are_same = std::ranges::all_of(components_, [&](const auto& chosen) {
    return folder.component(chosen.first) == chosen.second;
  });
  for_each_at_once(members_.size(), poll, [&](std::size_t i) {
    if (!are_same) return;
    const Member now = i == 0 ? main : folder.open(members_[i].name);
    if (now.file != members_[i].file || now.direct != members_[i].direct) are_same = false;
  });
  return are_same && std::ranges::all_of(settings_, [&](const auto& said) {
           return QuantisationSettings(folder.config(said.first)).text == said.second;
         });
}

}  // namespace tensord
