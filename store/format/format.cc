#include "store/format/format.h"

#include <algorithm>
#include <array>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/archive.h"
#include "store/format/file_name.h"
#include "store/format/foreign.h"
#include "store/format/gguf.h"
#include "store/format/hdf5/hdf5.h"
#include "store/format/numpy.h"
#include "store/format/onnx/onnx.h"
#include "store/format/pipeline.h"
#include "store/format/pytorch/distributed.h"
#include "store/format/pytorch/pytorch.h"
#include "store/format/quantised/schemes.h"
#include "store/format/safetensors.h"
#include "store/format/shard_index.h"
#include "store/format/tar.h"

namespace tensord {
namespace {

// The first that recognises a file reads it. HDF5 comes late, because it may start with anything.
constexpr auto kFormats = std::to_array<Format>({
    {"tar", is_tar, read_tar},
    {"safetensors", is_safetensors, read_safetensors},
    {"zip", is_archive, read_archive},
    {"gguf", is_gguf, read_gguf},
    {"npy", is_npy, read_npy},
    {"pytorch", is_legacy_pytorch, read_legacy_pytorch},
    {"distributed", is_distributed, read_distributed},
    {"hdf5", is_hdf5, read_hdf5},
    {"onnx", is_onnx, read_onnx},
    {"shard index", is_shard_index, read_shard_index},
});

const Format& format_of(const Input& input) {
  // Its content can look like a whole checkpoint, though it is one nameless piece of a tensor.
  if (is_distributed_data(input.name)) {
    fail(ErrorCode::bad_checkpoint,
         "it is one rank's part of a distributed checkpoint. Open the folder that holds it.");
  }
  // Only its name tells a pipeline's index from any model's config.
  static constexpr Format kPipeline{"diffusers", nullptr, read_pipeline};
  if (is_pipeline_index(input.name)) return kPipeline;
  const Format* format = recognise(input.bytes);
  if (format == nullptr) refuse_foreign(input);
  return *format;
}

Contents read_as(const Format& format, const Input& input, Siblings& siblings) {
  Contents contents = format.read(input, siblings);
  if (contents.format.empty()) contents.format = format.name;
  return contents;
}

Contents with_quantisation(Contents contents, Siblings& siblings) {
  if (contents.quantisation.empty() && may_have_codes(contents.entries)) {
    contents.quantisation[""] = std::make_shared<QuantisationSettings>(siblings.quantisation(""));
  }
  return contents;
}

}  // namespace

const Format* recognise(Bytes bytes) {
  const auto* found =
      std::ranges::find_if(kFormats, [&](const Format& f) { return f.recognises(bytes); });
  return found == kFormats.end() ? nullptr : found;
}

bool is_checkpoint(const std::string& name, Bytes bytes) {
  // Logs start with a brace too, a tar archive can hold anything, and much else can look like ONNX.
  return recognise(bytes) != nullptr &&
         (has_checkpoint_extension(name) ||
          !(is_shard_index(bytes) || is_tar(bytes) || is_onnx(bytes)));
}

Contents read_member(const Input& input, Siblings& siblings) {
  try {
    return read_as(format_of(input), input, siblings);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(input.name), error.what());
  }
}

Contents read_model(const Input& input, Siblings& siblings) {
  return with_quantisation(read_member(input, siblings), siblings);
}

Contents read_shard(const Input& input, Siblings& siblings) {
  const Format* format = recognise(input.bytes);
  if (is_pipeline_index(input.name) || (format != nullptr && format->read == read_shard_index)) {
    fail(ErrorCode::bad_checkpoint, "{}: it is a JSON file, not a shard", printable(input.name));
  }
  return read_member(input, siblings);
}

Index read_index(const Input& input, Siblings& siblings) {
  Contents contents = with_quantisation(read_as(format_of(input), input, siblings), siblings);
  std::string format(contents.format);
  const std::vector<Bytes> files = siblings.opened();
  Index index(std::move(format), std::move(contents), files);
  index.set_weights(find_weights(index, files));
  return index;
}

}  // namespace tensord
