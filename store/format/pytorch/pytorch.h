// Reads the two file layouts of torch.save, each of which holds a pickle and the tensors' storages.
#pragma once

#include <string>

#include "store/format/format.h"

namespace tensord {

class Region;
class Zip;

/// An archive of torch.save or of TorchScript, whose members' names start with `root`.
Contents read_pytorch_zip(const Zip& zip, const std::string& root);

/// What torch.save has written into part of another file.
Contents read_saved(const Region& saved);

/// By the member "byteorder" under `root`.
bool is_big_endian(const Zip& zip, const std::string& root);

/// The stream that torch.save wrote before version 1.6.
bool is_legacy_pytorch(Bytes bytes);
Contents read_legacy_pytorch(const Input& input, Siblings& siblings);

}  // namespace tensord
