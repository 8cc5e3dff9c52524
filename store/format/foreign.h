// Recognises files that tensord does not serve, so that the error can say what they are and how to
// convert them.
#pragma once

#include "store/format/format.h"

namespace tensord {

/// A caller may name this either by a file or by its folder.
inline constexpr std::string_view kUnzippedCheckpoint =
    "it is an unzipped PyTorch checkpoint, or part of one. Use the file that it was unzipped from, "
    "or zip the folder that holds data.pkl again.";

/// Throws an error that says what a file is, given that it is in none of the formats served.
[[noreturn]] void refuse_foreign(const Input& input);

}  // namespace tensord
