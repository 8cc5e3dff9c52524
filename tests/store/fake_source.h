// Checkpoints that exist only in memory, and whose reads a test can count, stall and fail.
#pragma once

#include <atomic>
#include <map>

#include "store/base/fail.h"
#include "store/plan/pieces.h"
#include "store/source/snapshot.h"

namespace tensord::test {

/// u8 vectors called "t0", "t1" and so on, each byte of which follows from its place.
class FakeSnapshot final : public Snapshot {
 public:
  FakeSnapshot(std::string version, const std::vector<std::int64_t>& sizes)
      : version_(std::move(version)), index_(index_of(sizes)) {}

  std::byte byte_at(std::uint32_t number, std::int64_t place) const {
    return static_cast<std::byte>(version_.back() + 31 * number + place % 251);
  }

  const Index& index() const override { return index_; }
  const std::string& version() const override { return version_; }
  State state() const override { return current_state; }
  std::uint64_t largest_neighbour() const override { return neighbour_bytes; }
  void verify(const Poll& /*poll*/) const override {}

  void read(const ReadRequest& request) const override {
    for (Target* target : request.targets) {
      if (!target->claim()) continue;
      for (Pieces pieces(target->parts(), request.ordered_piece_bytes.value_or(kHugePage));
           !pieces.is_done();) {
        const std::vector<Part> piece = pieces.next();
        target->write(piece, [&](std::byte* out) { write(piece, out); });
      }
      before_completing(request.poll);
      target->complete();
    }
  }

  std::atomic<State> current_state = State::current;
  std::uint64_t neighbour_bytes = 0;
  /// Stands for the check that ends the reading of a target. It may wait or throw.
  std::function<void(const Poll&)> before_completing = [](const Poll&) {};
  mutable std::atomic<std::uint64_t> bytes_read = 0;

 private:
  static Index index_of(const std::vector<std::int64_t>& sizes) {
    Contents contents;
    std::vector<std::uint32_t> originals;
    for (const std::int64_t size : sizes) {
      const std::uint32_t number = originals.emplace_back(originals.size());
      contents.entries.push_back({.name = "t" + std::to_string(number),
                                  .dtype = DType::u8,
                                  .shape = {size},
                                  .offset = number});
    }
    return {"fake", std::move(contents), std::move(originals)};
  }

  void write(Parts piece, std::byte* out) const {
    for (const Part& part : piece) {
      const std::int64_t first = part.plan->flat_start().value() + part.first;
      for (std::int64_t i = 0; i < part.count; ++i) {
        out[part.offset - piece[0].offset + i] = byte_at(part.plan->number, first + i);
      }
      bytes_read += part.count;
    }
  }

  const std::string version_;
  const Index index_;
};

/// Names that a test points at versions. Like a real source, it keeps no snapshot alive.
class FakeSource final : public Source {
 public:
  Opened open(const std::string& name, const std::string& /*version*/,
              const Lookup& /*lookup*/) override {
    const auto found = versions.find(name);
    if (found == versions.end()) fail(ErrorCode::checkpoint_not_found, "no {}", name);
    std::shared_ptr<FakeSnapshot> snapshot = snapshots[found->second].lock();
    if (!snapshot) snapshot = std::make_shared<FakeSnapshot>(found->second, Shape{1});
    snapshots[found->second] = snapshot;
    return {name, snapshot};
  }

  std::vector<std::string> list(const Lookup& /*lookup*/) override { return {}; }

  std::map<std::string, std::string> versions;                   ///< By name.
  std::map<std::string, std::weak_ptr<FakeSnapshot>> snapshots;  ///< By version.
};

}  // namespace tensord::test
