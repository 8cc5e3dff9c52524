#include "store/format/format.h"

#include <algorithm>
#include <array>

#include "store/format/foreign.h"
#include "store/format/safetensors.h"
#include "store/format/shard_index.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

// The first that recognises a file reads it.
constexpr auto kFormats = std::to_array<Format>({
    {"safetensors", is_safetensors, read_safetensors},
    {"shard index", is_shard_index, read_shard_index},
});

const Format& format_of(const Input& input) {
  const Format* format = recognise(input.bytes);
  if (format == nullptr) refuse_foreign(input);
  return *format;
}

}  // namespace

const Format* recognise(Bytes bytes) {
  const auto* found =
      std::ranges::find_if(kFormats, [&](const Format& f) { return f.recognises(bytes); });
  return found == kFormats.end() ? nullptr : found;
}

Contents read_shard(const Input& input, Siblings& siblings) {
  try {
    const Format& format = format_of(input);
    if (format.read == read_shard_index) {
      fail(ErrorCode::bad_checkpoint, "it is a JSON file, not a shard");
    }
    return format.read(input, siblings);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(input.name), error.what());
  }
}

Index read_index(const Input& input, Siblings& siblings) {
  const Format& format = format_of(input);
  Contents contents = format.read(input, siblings);
  const std::vector<Bytes> files = siblings.opened();
  // A sharded checkpoint has the format of its shards.
  const Format* last = recognise(files.back());
  return {std::string((last != nullptr ? *last : format).name), std::move(contents), files};
}

}  // namespace tensord
