// Bytes in, index out. A format is one file in this folder and one line in format.cc's table.
#pragma once

#include <string>
#include <vector>

#include "store/format/folder.h"
#include "store/format/index.h"
#include "store/format/quantised/settings.h"

namespace tensord {

/// One file of a checkpoint. Its bytes and its descriptor last as long as the index.
///
/// The bytes are a mapping of a file that others can change, or cut short, which turns them to
/// zeros. The store notices and discards the result, but a reader must stay within bounds even so:
/// it copies a length out before it checks and uses it.
struct Input {
  /// As the user or the shard index named it, without its folder for the main file.
  std::string name;
  Bytes bytes;
  /// For Entry::file. The main file is 0.
  std::uint32_t number = 0;
  int descriptor = -1;
  /// Where `bytes` start in the file. It is not zero for a member of a tar archive.
  std::uint64_t start = 0;
};

/// The folder that holds the main file, from which a reader opens the other shards.
class Siblings {
 public:
  virtual ~Siblings() = default;

  virtual Input open(const std::string& name) = 0;

  /// Opens each of `names` and calls read(file, its place in `names`), perhaps for several at once.
  using ReadSibling = std::function<void(const Input&, std::size_t)>;
  virtual void open_each(std::span<const std::string> names, const ReadSibling& read) {
    for (std::size_t i = 0; i < names.size(); ++i) read(open(names[i]), i);
  }

  /// What the config.json in `subfolder` says. An empty name stands for the folder itself.
  virtual QuantisationSettings quantisation(const std::string& subfolder) = 0;

  /// What a pipeline has in `subfolder`.
  virtual Component component(const std::string& subfolder) = 0;

  /// The bytes of every file opened so far, by number.
  virtual std::vector<Bytes> opened() const = 0;
};

struct Format {
  std::string_view name;
  /// Looks at a few bytes, never at the name.
  bool (*recognises)(Bytes bytes);
  /// Throws without naming the file, which the caller adds.
  Contents (*read)(const Input& input, Siblings& siblings);
};

/// The format that `bytes` appear to be in, if any.
const Format* recognise(Bytes bytes);

/// Whether a file in a folder counts as one of its checkpoints.
bool is_checkpoint(const std::string& name, Bytes bytes);

/// Reads a file on behalf of another, and names it in errors.
Contents read_member(const Input& input, Siblings& siblings);

/// As read_member, for the main file of a model that has `siblings` to itself.
Contents read_model(const Input& input, Siblings& siblings);

/// Reads a file in any format but a shard index. If it is none, the error says what it is.
Contents read_shard(const Input& input, Siblings& siblings);

/// Reads and validates the checkpoint whose main file is `input`.
Index read_index(const Input& input, Siblings& siblings);

}  // namespace tensord
