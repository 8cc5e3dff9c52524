// The two containers in which PyTorch puts a pickle and its storages.
#pragma once

#include <string>

#include "store/format/format.h"

namespace tensord {

class Zip;

/// An archive of torch.save or of TorchScript, whose members' names start with `root`.
Contents read_pytorch_zip(const Zip& zip, const std::string& root);

/// The stream that torch.save wrote before version 1.6.
bool is_legacy_pytorch(Bytes bytes);
Contents read_legacy_pytorch(const Input& input, Siblings& siblings);

}  // namespace tensord
