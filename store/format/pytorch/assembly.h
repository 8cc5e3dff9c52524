#pragma once

#include "store/format/index.h"

namespace tensord {

/// A box of a tensor that is stored by itself.
struct Chunk {
  Entry entry;
  /// Where its first element belongs.
  Shape origin;
};

/// The entry for the tensor of `shape` that `chunks` make up. Throws the reason unless they have
/// one dtype and give each element once.
Entry assemble(const Shape& shape, std::vector<Chunk> chunks);

}  // namespace tensord
