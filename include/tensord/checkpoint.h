#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensord/options.h"
#include "tensord/tensor.h"

namespace tensord {

struct TensorInfo {
  std::string name;
  DType dtype = DType::f32;
  Shape shape{};
  /// The earlier tensor that this one is tied to, or empty.
  std::string alias_of{};

  std::uint64_t bytes() const { return byte_size(dtype, shape); }
};

/// A weight that is stored as codes and scales, and is decoded for any request with a dtype.
struct QuantisedWeight {
  /// As in the unquantised model.
  std::string name;
  Shape shape{};
  /// Such as "gptq". Empty if the checkpoint does not say.
  std::string scheme{};
  /// The stored tensors that it stands for. The first has its codes.
  std::vector<std::string> parts{};
  /// Why it cannot be decoded, in which case it has no shape. Empty if it can be.
  std::string refusal{};
};

/// A sentence that names the first few of the entries that a batch left out.
TENSORD_API std::string describe_skipped(const std::string& checkpoint,
                                         const std::vector<Skipped>& skipped);

/// A file of a checkpoint, as the daemon sees it.
struct SourceFile {
  std::string path;
  std::uint64_t size = 0;
  std::uint64_t inode = 0;
  std::int64_t modified_ns = 0;
};

/// Receives the tensors of Checkpoint::stream as their bytes arrive.
struct StreamSink {
  /// Runs once, before any data.
  std::function<void(const std::vector<TensorInfo>& tensors)> start;
  /// Runs with the next bytes of a tensor, in order. It never runs for an empty tensor.
  std::function<void(std::size_t tensor, std::span<const std::byte> bytes)> data;
  /// As in BatchOptions.
  SkippedCallback on_skipped{};
};

/// One version of a checkpoint. It goes on serving that version if the files are replaced or
/// deleted, and fails with ErrorCode::changed if one is written to.
///
/// Thread-safe, and cheap to copy.
class TENSORD_API Checkpoint {
 public:
  /// The daemon's name for this checkpoint.
  const std::string& path() const;
  const std::string& version() const;
  const std::string& format() const;
  const std::vector<SourceFile>& files() const;

  /// Whether the daemon could share tensors on a GPU with this process, when this was opened.
  bool has_gpus() const;

  /// Each of these is fetched on first use, and kept. Tensors are in the checkpoint's own order.
  const std::vector<std::string>& names(const CallOptions& call = {}) const;
  const std::vector<TensorInfo>& tensors(const CallOptions& call = {}) const;
  const std::vector<QuantisedWeight>& quantised(const CallOptions& call = {}) const;
  const std::vector<Skipped>& skipped(const CallOptions& call = {}) const;
  const std::map<std::string, std::string>& metadata(const CallOptions& call = {}) const;

  bool contains(const std::string& name, const CallOptions& call = {}) const;

  /// Throws as get does if there is no such tensor.
  const TensorInfo& info(const std::string& name, const CallOptions& call = {}) const;

  /// The one of quantised() that has this name, or null.
  const QuantisedWeight* find_quantised(const std::string& name,
                                        const CallOptions& call = {}) const;

  Tensor get(const std::string& name, const GetOptions& options = {}) const;

  /// The options apply to the outcome. The tensor has no name.
  Tensor get(const Derived& derived, const GetOptions& options = {}) const;

  /// A tensor for each request, in order, in one round trip.
  std::vector<Tensor> get_many(std::span<const Request> requests,
                               const BatchOptions& options = {}) const;

  /// Every tensor that `filter` lets through, in one round trip.
  std::vector<Tensor> load(const Filter& filter = {}, const BatchOptions& options = {}) const;

  /// Delivers what load would, in bounded memory, and adds nothing to the daemon's cache.
  void stream(const Filter& filter, const StreamSink& sink, const CallOptions& call = {}) const;

  /// Has the daemon build what load would, for workers that come later. Returns its size in bytes.
  std::uint64_t warm(const Filter& filter = {}, const ProgressCallback& progress = {},
                     const CallOptions& call = {}) const;

  /// Throws if the data fails a checksum that its format has.
  void verify(const CallOptions& call = {}) const;

  struct State;

 private:
  friend class Client;

  explicit Checkpoint(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace tensord
