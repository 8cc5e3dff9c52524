#include "store/source/catalog.h"

#include <algorithm>
#include <future>
#include <optional>
#include <thread>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/os/heap_meter.h"

namespace tensord {
namespace {

std::size_t file_count(const Snapshot& snapshot) {
  return std::max<std::size_t>(snapshot.files().size(), 1);
}

[[noreturn]] void refuse_gone(const std::string& name, const std::string& version,
                              const std::string& now) {
  fail(ErrorCode::changed, "{} changed, reopen the checkpoint: version {} is gone. {}", quote(name),
       quote(version), now);
}

}  // namespace

bool Catalog::Record::is_idle() const {
  return snapshot.use_count() == 1 && std::ranges::none_of(holds, [](const auto& each) {
           return is_held(each->deposited.file);
         });
}

bool Catalog::Record::is_named() const {
  return std::ranges::any_of(names, [](const auto& name) { return name.second; });
}

Amount Catalog::Record::size() const {
  return bytes_amount(snapshot->index_bytes()) +
         descriptors_amount(snapshot->files().size() + holds.size());
}

Catalog::Catalog(std::vector<std::unique_ptr<Source>> sources, std::size_t max_files,
                 OnGone on_gone, DescribeHolder describe_holder, Depot* depot)
    : sources_(std::move(sources)),
      max_files_(max_files),
      on_gone_(std::move(on_gone)),
      describe_holder_(std::move(describe_holder)),
      depot_(depot),
      close_at_(max_files),
      reclaimer_(ledger().add({Expense::indexes, std::bind_front(&Catalog::reclaim, this),
                               [this] { return describe_holders(); }})) {}

std::string Catalog::resolve(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto alias = aliases_.find(name);
  return alias == aliases_.end() ? name : alias->second;
}

std::shared_ptr<const Snapshot> Catalog::find(const std::string& name, const std::string& version) {
  const std::lock_guard lock(mutex_);
  const auto found = records_.find(version);
  if (found == records_.end() || !found->second.names.contains(name)) return nullptr;
  found->second.last_use = ++clock_;
  return found->second.snapshot;
}

Opened Catalog::ask_sources(const std::string& name, const std::string& version,
                            const Lookup& lookup) {
  for (std::size_t i = 0;; ++i) {
    try {
      return sources_.at(i)->open(name, version, lookup);
    } catch (const Error& error) {
      if (i + 1 == sources_.size() || !is_absent(error)) throw;
    }
  }
}

Opened Catalog::open(const std::string& given, const std::string& version, const Lookup& lookup) {
  const std::string name = resolve(given);
  if (auto snapshot = lookup.variant.empty() ? find(name, version) : nullptr) {
    return {name, std::move(snapshot)};
  }
  Opened opened;
  try {
    for (std::uint64_t revocations = 0; !opened.snapshot || !remember(opened, revocations);) {
      revocations = revocations_;
      opened = ask_sources(name, version, lookup);
    }
  } catch (const Error& error) {
    if (!version.empty() && error.code() == ErrorCode::bad_checkpoint)
      refuse_gone(given, version, error.what());
    throw;
  }
  const std::string& found = opened.snapshot->version();
  if (version.empty() || version == found) return opened;
  if (auto snapshot = find(opened.name, version)) return {opened.name, std::move(snapshot)};
  if (version == layout_part(found)) {
    fail(ErrorCode::invalid_argument,
         "{} is half of a version, which cannot tell two sets of weights apart. Pass all of it.",
         quote(version));
  }
  refuse_gone(given, version, "It is now " + found + ".");
}

/// Returns false if names have been revoked since the source was asked.
bool Catalog::remember(const Opened& opened, std::uint64_t revocations) {
  const std::string& version = opened.snapshot->version();
  std::vector<Record> closed;  // Their files close after the lock is released.
  const std::lock_guard lock(mutex_);
  if (revocations != revocations_) return false;
  Record& record = records_[version];
  if (!record.snapshot) open_files_ += file_count(*opened.snapshot);
  // A version comes back as a new snapshot after an I/O error.
  closed.emplace_back().snapshot = std::exchange(record.snapshot, opened.snapshot);
  record.last_use = ++clock_;
  const auto [current, is_first] = current_versions_.try_emplace(opened.name, version);
  if (opened.is_current && current->second != version) {
    Record& earlier = records_.at(current->second);
    earlier.names[opened.name] = false;
    record.loaded |= earlier.loaded;
    current->second = version;
  }
  record.names[opened.name] = current->second == version;
  if (open_files_ > close_at_) close_idle(closed);
  return true;
}

Catalog::Record Catalog::take(Records::iterator record) {
  for (const auto& [name, is_current] : record->second.names) {
    if (is_current) current_versions_.erase(name);
  }
  open_files_ -= file_count(*record->second.snapshot);
  return std::move(records_.extract(record).mapped());
}

/// From the least recently used.
std::vector<Catalog::Records::iterator> Catalog::idle_records() {
  std::vector<Records::iterator> idle;
  for (auto it = records_.begin(); it != records_.end(); ++it) {
    if (!it->second.loaded && it->second.is_idle()) idle.push_back(it);
  }
  std::ranges::sort(idle, {}, [](Records::iterator it) { return it->second.last_use; });
  return idle;
}

void Catalog::close_idle(std::vector<Record>& closed) {
  // Closing a quarter at a time spreads the cost of this search over many opens.
  const std::size_t slack = max_files_ / 4;
  for (const Records::iterator record : idle_records()) {
    if (open_files_ + slack > max_files_) closed.push_back(take(record));
  }
  close_at_ = std::max(max_files_, open_files_ + slack);
}

Amount Catalog::reclaim(Amount wanted, bool is_trial) {
  std::vector<Record> closed;
  Amount freed;
  std::unique_lock lock(mutex_);
  for (const Records::iterator record : idle_records()) {
    if (!(wanted - freed).has_any()) break;
    freed += record->second.size();
    if (!is_trial) closed.push_back(take(record));
  }
  lock.unlock();
  if (closed.empty()) return freed;
  // Closing a file can wait on its mount, with which whoever needs the room has nothing to do.
  std::packaged_task<void()> closing([closed = std::move(closed), freed]() mutable {
    closed.clear();
    return_freed_memory(freed.bytes);
  });
  const std::future<void> done = closing.get_future();
  std::thread(std::move(closing)).detach();
  done.wait_for(std::chrono::milliseconds(500));
  return freed;
}

std::string Catalog::describe_holders() const {
  std::map<HolderId, std::uint64_t> counts;
  for (const Listing& listing : open_checkpoints()) {
    for (const HolderId holder : listing.holders) ++counts[holder];
  }
  return largest_holders(counts, describe_holder_, with_commas);
}

// The caller's snapshot keeps the record from being idle until the hold is taken.
Fd Catalog::hold(const Opened& opened, HolderId holder) {
  for (std::shared_ptr<const Holds> fresh;;) {
    std::unique_lock lock(mutex_);
    const auto record = records_.find(opened.snapshot->version());
    if (record == records_.end()) {
      fail(ErrorCode::changed, "{} changed, reopen the checkpoint", quote(opened.name));
    }
    auto& all = record->second.holds;
    if (all.empty() && fresh) all.push_back(fresh);
    const std::shared_ptr<const Holds> holds = all.empty() ? nullptr : all[0];
    lock.unlock();
    if (holds) return lend(holds->deposited.file, holder);
    fresh = make_holds(opened);
  }
}

std::shared_ptr<const Catalog::Holds> Catalog::make_holds(const Opened& opened) const {
  auto holds = std::make_shared<Holds>();
  Fd file = make_memory_file("tensord-version", 1);
  if (depot_ == nullptr) {
    seal(file);
    holds->deposited = {std::move(file)};
  } else {
    label_and_seal(file,
                   {Label::Kind::holds,
                    Writer().sequence(opened.name).sequence(opened.snapshot->version()).bytes, 1});
    holds->deposited = depot_->deposit(std::move(file));
  }
  return holds;
}

void Catalog::adopt_holds(Deposited file, const Label& label, const Lookup& lookup) {
  if (!is_held(file.file)) return;
  const auto holds = std::make_shared<Holds>();
  holds->deposited = std::move(file);
  Cursor in(std::as_bytes(std::span(label.text)), "a label");
  const std::string name = in.string();
  const Opened opened = open(name, in.string(), lookup);
  const std::lock_guard lock(mutex_);
  const auto record = records_.find(opened.snapshot->version());
  if (record != records_.end()) record->second.holds.push_back(holds);
}

void Catalog::load(const Opened& opened) {
  const std::lock_guard lock(mutex_);
  if (const auto record = records_.find(opened.snapshot->version()); record != records_.end()) {
    record->second.loaded = true;
  }
}

void Catalog::add_alias(const std::string& alias, const Opened& opened, const Lookup& lookup) {
  std::optional<Opened> hidden;
  try {
    hidden = ask_sources(alias, "", lookup);
  } catch (const Error& error) {
    if (!is_absent(error) && error.code() != ErrorCode::bad_checkpoint) throw;
  }
  if (hidden && hidden->name != opened.name) {
    fail(ErrorCode::invalid_argument, "the alias {} would hide the checkpoint {}. Choose another.",
         quote(alias), quote(hidden->name));
  }
  const std::lock_guard lock(mutex_);
  if (alias != opened.name) aliases_[alias] = opened.name;
}

Catalog::Names Catalog::names() const {
  const std::lock_guard lock(mutex_);
  Names names{aliases_, {}};
  for (const auto& [name, version] : current_versions_) {
    if (records_.at(version).loaded) names.loaded.insert(name);
  }
  return names;
}

void Catalog::restore_aliases(std::map<std::string, std::string> aliases) {
  const std::lock_guard lock(mutex_);
  aliases_.merge(aliases);
}

void Catalog::revoke(const std::function<bool(const Opened&)>& is_revoked) {
  std::vector<Opened> revoked;
  std::unique_lock lock(mutex_);
  ++revocations_;
  for (const auto& [version, record] : records_) {
    for (const auto& [name, is_current] : record.names) revoked.push_back({name, record.snapshot});
  }
  lock.unlock();
  std::erase_if(revoked, std::not_fn(is_revoked));
  for (const Opened& opened : revoked) {
    const std::string& name = opened.name;
    std::optional<Record> closed;
    lock.lock();
    std::erase_if(aliases_, [&](const auto& alias) { return alias.second == name; });
    if (const auto record = records_.find(opened.snapshot->version()); record != records_.end()) {
      auto& names = record->second.names;
      if (const auto known = names.extract(name); known && known.mapped())
        current_versions_.erase(name);
      if (names.empty()) closed = take(record);
    }
    lock.unlock();
    if (closed) on_gone_(opened.snapshot->content_key());
  }
}

std::vector<std::string> Catalog::unload(const std::string& given, const Lookup& lookup) {
  std::string name = resolve(given);
  if (name == given) name = open(given, "", lookup).name;
  std::vector<std::string> versions;
  std::vector<Record> closed;
  const std::lock_guard lock(mutex_);
  std::erase_if(aliases_, [&](const auto& alias) { return alias.second == name; });
  for (auto it = records_.begin(); it != records_.end();) {
    const auto record = it++;
    if (!record->second.names.contains(name)) continue;
    versions.push_back(record->second.snapshot->content_key());
    record->second.loaded = false;
    if (record->second.is_idle()) closed.push_back(take(record));
  }
  return versions;
}

std::size_t Catalog::size() const {
  const std::lock_guard lock(mutex_);
  return records_.size();
}

std::vector<Catalog::Listing> Catalog::open_checkpoints() const {
  std::vector<Listing> all;
  std::vector<std::vector<std::shared_ptr<const Holds>>> holds;
  std::unique_lock lock(mutex_);
  for (const auto& [version, record] : records_) {
    Listing& listing = all.emplace_back();
    const auto current =
        std::ranges::find_if(record.names, [](const auto& name) { return name.second; });
    listing.opened = {(record.is_named() ? current : record.names.begin())->first, record.snapshot};
    listing.is_outdated = record.is_outdated || !record.is_named();
    holds.push_back(record.holds);
    for (const auto& [alias, name] : aliases_) {
      const auto named = record.names.find(name);
      if (named != record.names.end() && named->second) listing.aliases.push_back(alias);
    }
  }
  lock.unlock();
  for (std::size_t i = 0; i < all.size(); ++i) {
    for (const auto& each : holds[i]) {
      std::ranges::copy(holders(each->deposited.file), std::back_inserter(all[i].holders));
    }
  }
  std::ranges::stable_sort(all, {}, [](const Listing& listing) { return listing.opened.name; });
  return all;
}

std::vector<std::string> Catalog::list(const Lookup& lookup) const {
  std::set<std::string> names;
  for (const auto& source : sources_) {
    for (std::string& name : source->list(lookup)) names.insert(std::move(name));
  }
  const std::lock_guard lock(mutex_);
  for (const auto& [alias, name] : aliases_) names.insert(alias);
  return {names.begin(), names.end()};
}

void Catalog::sweep() {
  for (std::string version;;) {
    std::optional<Record> closed;
    std::unique_lock lock(mutex_);
    auto record = records_.upper_bound(version);
    if (record == records_.end()) return;
    version = record->first;
    if (std::exchange(record->second.sweeping, true)) continue;
    std::shared_ptr<const Snapshot> snapshot = record->second.snapshot;
    lock.unlock();
    const Snapshot::State state = snapshot->state();
    lock.lock();
    record = records_.find(version);
    if (record != records_.end()) record->second.sweeping = false;
    if (record != records_.end() && record->second.snapshot == snapshot) {
      snapshot.reset();
      record->second.is_outdated = state == Snapshot::State::outdated;
      const bool is_outdated = record->second.is_outdated || !record->second.is_named();
      if (state == Snapshot::State::broken || (is_outdated && record->second.is_idle())) {
        closed = take(record);
      }
    }
    const auto shares_results = [&](const auto& other) {
      return other.second.snapshot->content_key() == closed->snapshot->content_key();
    };
    const bool is_gone = closed && std::ranges::none_of(records_, shares_results);
    lock.unlock();
    if (is_gone) on_gone_(closed->snapshot->content_key());
  }
}

}  // namespace tensord
