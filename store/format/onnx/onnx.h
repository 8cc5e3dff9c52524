// Reads the initialisers and constants of an ONNX model, in its subgraphs and functions too.
#pragma once

#include "store/format/format.h"

namespace tensord {

bool is_onnx(Bytes bytes);
Contents read_onnx(const Input& input, Siblings& siblings);

}  // namespace tensord
