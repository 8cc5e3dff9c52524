// Recognises files that tensord does not serve, so that the error can say what they are and how to
// convert them.
#pragma once

#include "store/format/format.h"

namespace tensord {

/// Messages for formats that a caller may name either by a file or by its folder.
inline constexpr std::string_view kDistributedCheckpoint =
    "it is a distributed checkpoint of torch.distributed.checkpoint, or part of one, which is not "
    "served. To get one file, run \"python -m torch.distributed.checkpoint.format_utils "
    "dcp_to_torch FOLDER model.pt\".";
inline constexpr std::string_view kExportedProgram =
    "it is a program of torch.export (.pt2), which is not served. To get a checkpoint, pass "
    "torch.export.load(path).state_dict to torch.save.";
inline constexpr std::string_view kUnzippedCheckpoint =
    "it is an unzipped PyTorch checkpoint, or part of one. Use the file that it was unzipped from, "
    "or zip the folder that holds data.pkl again.";

/// Throws an error that says what a file is, given that it is in none of the formats served.
[[noreturn]] void refuse_foreign(const Input& input);

}  // namespace tensord
