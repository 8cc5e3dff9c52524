// What a segment holds, in terms that another daemon understands.
#pragma once

#include <bitset>
#include <memory>
#include <string>
#include <vector>

#include "store/cache/gpu_memory.h"
#include "store/os/depot.h"
#include "store/plan/fill.h"
#include "store/source/snapshot.h"

namespace tensord {

/// Tells the results of one version apart. Aliases share theirs.
struct ResultKey {
  std::uint32_t number;
  DType dtype;
  std::string selection{};

  static ResultKey of(const Plan& plan) {
    if (plan.formula() != nullptr) return {plan.number, plan.dtype, plan.derivation->key};
    return {plan.number, plan.dtype, plan.cut ? plan.cut->selection.key() : ""};
  }

  bool operator==(const ResultKey&) const = default;

  friend std::size_t hash_value(const ResultKey& key) {
    const std::size_t whole = std::size_t{key.number} << 8 | static_cast<std::size_t>(key.dtype);
    return key.selection.empty() ? whole : whole ^ std::hash<std::string>()(key.selection);
  }
};

/// What is still known of a version when only its results are left.
struct Provenance {
  static Provenance of(const Snapshot& snapshot);

  /// As in Snapshot, these four.
  std::string content_key;
  std::string name;
  std::string version;
  std::optional<uid_t> owner;
  std::string format;
  std::uint64_t file_bytes = 0;
  std::uint64_t tensors = 0;
};

using DTypeSet = std::bitset<128>;

struct Description {
  std::uint32_t decoder_revision = kDecoderRevision;
  std::uint64_t id = 0;
  std::uint64_t size = 0;
  std::uint64_t huge_bytes = 0;
  std::shared_ptr<const Provenance> provenance{};
  /// One of each for a result.
  std::vector<ResultKey> keys{};
  std::vector<Extent> extents{};
  Home home{};
};

Label to_label(const Description& description);

/// Throws if the label does not describe a segment of its file's size.
Description from_label(const Label& label);

/// A GPU's memory can have no label. An empty memory file beside it has this one, and the holds.
struct GpuLabel {
  static GpuLabel from(const Label& label);
  Label to_label() const;

  std::string uuid;
  uid_t user;
  /// The depot's name for the descriptor of the memory.
  std::string memory;
  /// The label that the segment would have in main memory.
  Label segment;
};

}  // namespace tensord
