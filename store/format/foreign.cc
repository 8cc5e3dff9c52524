#include "store/format/foreign.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr std::string_view kTensorFlow =
    "it is part of a TensorFlow bundle (a checkpoint or a SavedModel), which is not served. To "
    "get safetensors, read it with tf.train.load_checkpoint and write the arrays with "
    "safetensors.numpy.save_file.";

bool has_at(std::string_view file, std::size_t at, std::string_view magic) {
  return file.size() > at && file.substr(at).starts_with(magic);
}

bool is_tensorflow(std::string_view file) {
  constexpr std::string_view kTableFooter = "\x57\xfb\x80\x8b\x24\x75\x47\xdb";  // Of .index.
  constexpr std::string_view kSavedModel = "\x08\x01\x12";  // Schema version 1, then a graph.
  return file.ends_with(kTableFooter) || file.starts_with(kSavedModel) ||
         file.starts_with("model_checkpoint_path:");
}

/// What to say of a model in a format that is not served. Empty for any other file.
std::string_view describe_model(std::string_view file, std::string_view name) {
  if (file.starts_with("RTEN") || has_at(file, 4, "RTEN")) {
    return "it is an RTen model (.rten), which is not served. Go back to the ONNX file that "
           "it was converted from, or export its checkpoint as safetensors.";
  }
  // The data of a bundle is bare numbers, so only its name tells.
  if (is_tensorflow(file) || name.find(".data-0") != name.npos) return kTensorFlow;
  if (has_at(file, 4, "TFL3")) {
    return "it is a TensorFlow Lite model, which is not served. Export safetensors from the model "
           "that it was converted from.";
  }
  if (file.starts_with("lmgg") || file.starts_with("fmgg") || file.starts_with("tjgg")) {
    return "it is in a GGML format from before GGUF, which is not served. Convert it to GGUF.";
  }
  if (has_at(file, 257, "ustar")) return "it is a tar archive whose first header is damaged";
  if (file.starts_with("\x1f\x8b")) return "it is compressed with gzip. Decompress it first.";
  if (file.size() > 32 && file[0] == '\x80' && file[1] >= 2 && file[1] <= 5) {
    if (name.ends_with("data.pkl") && file.substr(0, 1 << 20).find("Storage") != file.npos) {
      return kUnzippedCheckpoint;
    }
    return "it is a Python pickle that torch.save did not write. Save its tensors with torch.save, "
           "numpy.savez or safetensors.";
  }
  return {};
}

std::string_view describe(Bytes bytes, std::string_view name) {
  const std::string head = lower_case(trim(as_text(bytes).substr(0, 512)));
  if (bytes.empty()) return "the file is empty. Did the download or the save fail?";
  if (head.starts_with("version https://git-lfs")) {
    return "it is a Git LFS pointer, not the weights. Run \"git lfs pull\" in its repository.";
  }
  if (head.starts_with("<!doctype html") ||
      (head.starts_with('<') && head.find("<html") != std::string::npos)) {
    return "it is an HTML page, not a checkpoint. The download may have hit a login or an error.";
  }
  if (head.starts_with("\xff\xfe{") || head.starts_with({"\xfe\xff\0{", 4})) {
    return "it is JSON in UTF-16. Save it as UTF-8.";
  }
  if (const auto model = describe_model(as_text(bytes), name); !model.empty()) return model;
  if (bytes.size() <= 32) return "it is too short to be a checkpoint. Is the download incomplete?";
  if (std::ranges::all_of(head, [](char c) { return c == 0; })) {
    return "it starts with zeros, where a checkpoint has its header";
  }
  return "it is in none of the formats served: safetensors, PyTorch, GGUF, ONNX, HDF5, Keras and "
         "NumPy";
}

}  // namespace

void refuse_foreign(const Input& input) {
  fail(ErrorCode::bad_checkpoint, "{}", describe(input.bytes, input.name));
}

}  // namespace tensord
