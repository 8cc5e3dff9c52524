#include "store/format/foreign.h"

#include <algorithm>

#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

std::string_view describe(Bytes bytes) {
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
  if (bytes.size() < 10) return "it is too short to be a checkpoint. Is the download incomplete?";
  if (std::ranges::all_of(head, [](char c) { return c == 0; })) {
    return "it starts with zeros. Is the download incomplete?";
  }
  return "it is in none of the formats served: safetensors, PyTorch, GGUF, HDF5, Keras and NumPy";
}

}  // namespace

void refuse_foreign(const Input& input) {
  fail(ErrorCode::bad_checkpoint, "{}", describe(input.bytes));
}

}  // namespace tensord
