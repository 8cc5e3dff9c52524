#include "service/inheritance.h"

#include "store/base/fail.h"
#include "store/format/cursor.h"

namespace tensord {
namespace {

/// The sorts of item in a label of names.
enum class Item : std::uint8_t { alias, load, pin };

Cursor reader_of(const Label& label) { return {std::as_bytes(std::span(label.text)), "a label"}; }

/// Runs `action`, and returns the error that kept it from its end.
std::optional<Error> attempt(const std::function<void()>& action) try {
  action();
  return std::nullopt;
} catch (const Error& error) {
  if (error.code() == ErrorCode::cancelled) throw;
  return error;
}

}  // namespace

std::size_t Inheritance::adopt(std::vector<Deposited> files) {
  std::size_t dropped = 0;
  std::optional<Label> names;
  std::vector<std::pair<Deposited, Label>> labelled;
  std::map<std::string, Deposited> unlabelled;
  for (Deposited& file : files) {
    std::optional<Label> label;
    attempt([&] { label = read_label(file.file); });
    if (label) {
      labelled.emplace_back(std::move(file), std::move(*label));
    } else {
      unlabelled.try_emplace(std::string(file.name), std::move(file));
    }
  }
  const auto take_from_gpu = [&](Deposited file, const GpuLabel& label) {
    auto memory = unlabelled.extract(label.memory);
    if (!memory) fail(ErrorCode::internal, "a GPU segment lacks its memory");
    store_.cache.adopt({std::move(memory.mapped()), std::move(file)}, label.segment,
                       {&store_.cache.gpu(label.uuid), label.user});
  };
  const auto take = [&](Deposited file, Label label) {
    switch (label.kind) {
      case Label::Kind::segment: return store_.cache.adopt({.file = std::move(file)}, label);
      case Label::Kind::gpu_segment: return take_from_gpu(std::move(file), GpuLabel::from(label));
      case Label::Kind::holds: return void(unconfirmed_holds_.emplace_back(std::move(file), label));
      case Label::Kind::names:
        // A daemon that was killed may have left the earlier names too.
        if (const auto serial = reader_of(label).read<std::uint64_t>(); serial > serial_) {
          serial_ = serial;
          names = std::move(label);
          std::swap(names_, file);
        }
        return;
    }
    fail(ErrorCode::unsupported, "it has no label that this version knows");
  };
  for (auto& each : labelled) {
    if (attempt([&] { take(std::move(each.first), std::move(each.second)); })) ++dropped;
  }
  dropped += unlabelled.size();
  if (names && attempt([&] { restore_names(*names); })) ++dropped;
  return dropped;
}

void Inheritance::restore_names(const Label& label) {
  Cursor in = reader_of(label);
  for (in.read<std::uint64_t>(); !in.rest().empty();) {
    const auto item = in.read<Item>();
    const std::string name = in.string();
    if (item == Item::alias) store_.catalog.restore_aliases({{name, in.string()}});
    if (item == Item::load) unconfirmed_loads_.insert(name);
    if (item != Item::pin) continue;
    const std::string dtype = in.string();
    Pins::Listing listing{{name, dtype.empty() ? std::nullopt : std::optional(parse_dtype(dtype))},
                          in.read<std::uint8_t>() != 0};
    for (auto count = in.read<std::uint32_t>(); count > 0; --count) {
      listing.segments.push_back(in.read<std::uint64_t>());
    }
    pins_.restore(listing);
  }
}

void Inheritance::record_names() {
  if (!store_.depot) return;
  const std::lock_guard lock(mutex_);
  Catalog::Names names = store_.catalog.names();
  names.loaded.insert(unconfirmed_loads_.begin(), unconfirmed_loads_.end());
  Writer out;
  out.plain(++serial_);
  for (const auto& [alias, name] : names.aliases)
    out.plain(Item::alias).sequence(alias).sequence(name);
  for (const std::string& name : names.loaded) out.plain(Item::load).sequence(name);
  for (const Pins::Listing& listing : pins_.list()) {
    const auto& [checkpoint, dtype] = listing.pin;
    out.plain(Item::pin).sequence(checkpoint).sequence(dtype ? to_string(*dtype) : "");
    out.plain(listing.is_configured).sequence(listing.segments);
  }
  Fd file = make_memory_file("tensord-names", 0);
  label_and_seal(file, {Label::Kind::names, out.bytes});
  Deposited fresh = store_.depot->deposit(std::move(file));
  std::swap(names_, fresh);
}

void Inheritance::confirm(const Poll& poll) {
  const PollScope scope(poll);
  Catalog& catalog = store_.catalog;
  for (; !unconfirmed_holds_.empty(); unconfirmed_holds_.pop_back()) {
    auto& holds = unconfirmed_holds_.back();
    attempt([&] { catalog.adopt_holds(std::move(holds.first), holds.second, {poll}); });
  }
  for (std::unique_lock lock(mutex_); !unconfirmed_loads_.empty();) {
    const std::string name = *unconfirmed_loads_.begin();
    lock.unlock();
    attempt([&] { catalog.load(catalog.open(name, "", {poll})); });
    lock.lock();
    unconfirmed_loads_.erase(name);
  }
  for (const auto& [key, version] : store_.cache.census({}).versions) {
    const Provenance& from = *version.provenance;
    if (version.is_retired || from.name.empty()) continue;
    const auto error = attempt([&] { catalog.open(from.name, from.version, {poll}); });
    if (error && is_gone(*error)) store_.cache.retire(key);
  }
}

}  // namespace tensord
