#pragma once

#include "store/format/format.h"

namespace tensord {

/// What to say of forms that are met both as a file and as a folder.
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
