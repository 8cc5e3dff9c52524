// The index of a checkpoint, which is what a format's reader produces: where each tensor lies, and
// how it is encoded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "store/base/bytes.h"
#include "store/base/wait.h"
#include "store/tensor/selection.h"
#include "tensord/dtype.h"
#include "tensord/error.h"

namespace tensord {

inline constexpr std::size_t kMaxTensors = 1'000'000;
inline constexpr std::size_t kMaxRank = 64;
inline constexpr std::size_t kMaxNameBytes = 4096;
inline constexpr std::size_t kMaxMetadataKeys = 100'000;

/// The most stored tensors in a derived one, and so the most chunks of a tensor. One that is used
/// twice counts twice.
inline constexpr std::size_t kMaxInputs = 16'384;

/// The name of an array that is all that its file holds.
inline constexpr std::string_view kBareTensorName = "tensor";

struct Entry;

/// Produces elements that cannot be addressed in the mapping, such as compressed ones.
class Unpacker {
 public:
  virtual ~Unpacker() = default;

  /// Writes the elements in `box` to `out`, row-major, in the entry's dtype and byte order.
  /// Several threads call this at once, for parts of a tensor in roughly ascending order.
  virtual void read(const Entry& entry, const Box& box, std::byte* out) const = 0;
};

/// PyTorch's quantisation: value = (stored - zero_point) * scale.
struct Affine {
  /// One of each for the whole tensor, or one for each index of `axis`.
  std::vector<double> scales;
  std::vector<double> zero_points;
  std::optional<std::size_t> axis;
};

/// A tensor that is stored in chunks, which are joined along one dimension.
struct Assembly {
  std::size_t dim = 0;
  /// At least two, none of them empty. Each may be an assembly along another dimension.
  std::vector<Entry> chunks;
};

struct Entry {
  std::string name{};
  DType dtype = DType::f32;
  Shape shape{};
  /// In elements, and never negative. Empty means row-major, which packed dtypes always are.
  std::vector<std::int64_t> strides{};
  /// The file's number, as in Input, and the byte there at which element zero lies.
  std::uint32_t file = 0;
  std::uint64_t offset = 0;
  /// If set, it supplies the elements, and the meaning of `offset` is up to it.
  std::shared_ptr<const Unpacker> unpacker{};
  /// Set exactly for qint8, quint8 and qint32.
  std::shared_ptr<const Affine> affine{};
  bool big_endian = false;
  bool negate = false;
  bool conjugate = false;
  /// If set, it has the elements. `file` and `offset` are then those of its first chunk.
  std::shared_ptr<const Assembly> assembly{};
};

struct Encoding;
struct QuantisationSettings;

/// A tensor of the unquantised model, which the checkpoint has as codes and scales.
struct Weight {
  /// Its name, and the matrix of f32 that `encoding` gives. It lies nowhere.
  Entry entry{};
  /// The matrix takes this shape. If `is_transposed`, its last two dimensions are swapped after.
  Shape shape{};
  bool is_transposed = false;
  /// Such as "gptq". Empty if nothing says.
  std::string scheme{};
  /// The numbers of the entries that it stands for. The first has the codes.
  std::vector<std::uint32_t> parts{};
  /// Why it cannot be decoded, or empty.
  std::string refusal{};
  /// Null if it is refused, or if only another host can decode it.
  std::shared_ptr<const Encoding> encoding{};
};

struct SkippedEntry {
  std::string name;
  std::string reason;
};

struct Contents {
  std::vector<Entry> entries;
  std::vector<SkippedEntry> skipped;
  std::map<std::string, std::string> metadata;
  /// Each reads some data and throws if it fails a checksum of the format's.
  std::vector<std::function<void(const Poll&)>> checks;
  /// The format's name, if the reader can be more exact than its table entry, as for a zip archive.
  std::string_view format;
  /// What each model's config.json says, by how the names of that model's entries start.
  std::map<std::string, std::shared_ptr<const QuantisationSettings>> quantisation;

  /// Adds another file's. Of two values for one metadata key, the earlier stays.
  void append(Contents other);

  /// Makes this a part of something larger: "w" becomes "`name`.w", and a bare tensor `name`.
  void nest_in(const std::string& name);
};

/// Whether `error` can be the fault of one tensor, which leaves the rest of its file worth serving.
bool concerns_one_tensor(const Error& error);

/// Runs `add`. If that fails for the one tensor's sake, lists `name` as skipped and returns false.
bool skip_on_failure(Contents& contents, const std::string& name, const std::function<void()>& add);

/// Clears the strides if they are those of row-major order, so that the fast paths apply.
void drop_plain_strides(Entry& entry);

/// How many elements lie from the entry's first to its last, both included. Throws on overflow.
std::int64_t element_span(const Entry& entry);

/// The contents of a checkpoint, validated once and trusted from then on.
class Index {
 public:
  /// Checks each entry against the limits and against `files`, by file number. Makes all text
  /// UTF-8, and all names distinct: a second "w" becomes "w#2".
  Index(std::string format, Contents contents, std::span<const Bytes> files);
  /// For contents that have no files on this host: `originals` says which entries are aliases.
  Index(std::string format, Contents contents, std::vector<std::uint32_t> originals);
  Index(Index&&) noexcept;
  ~Index();

  const std::string& format() const { return format_; }
  const Contents& contents() const { return contents_; }
  const Entry& operator[](std::uint32_t number) const { return contents_.entries[number]; }
  std::uint32_t size() const { return contents_.entries.size(); }

  /// The number of the entry called `name`. If there is none, the error suggests other names.
  std::uint32_t number_of(std::string_view name) const;

  std::optional<std::uint32_t> find(std::string_view name) const;

  /// For the maker of the index, once.
  void set_weights(std::vector<Weight> weights);
  const std::vector<Weight>& weights() const { return weights_; }
  /// Null if there is none.
  const Weight* weight_named(std::string_view name) const;
  const Weight* weight_with_part(std::uint32_t number) const {
    return owners_.empty() ? nullptr : owners_[number];
  }

  /// The first entry that is the same elements in the same shape: `number`, unless it is an alias.
  std::uint32_t original(std::uint32_t number) const { return originals_[number]; }

  /// Entry numbers in the order of their data, and each entry's place in that order.
  const std::vector<std::uint32_t>& in_file_order() const { return in_file_order_; }
  std::uint32_t place(std::uint32_t number) const { return places_[number]; }

 private:
  struct Names;

  void name_entries();
  void order_entries();
  void find_aliases();

  std::string format_;
  Contents contents_;
  std::unique_ptr<Names> names_;
  std::vector<std::uint32_t> originals_;
  std::vector<std::uint32_t> in_file_order_;
  std::vector<std::uint32_t> places_;
  std::vector<Weight> weights_;
  std::vector<const Weight*> owners_;
};

}  // namespace tensord
