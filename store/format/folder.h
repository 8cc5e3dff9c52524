// Which files in a folder are checkpoints.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace tensord {

/// Whether the file of that name holds a checkpoint.
using Sniff = std::function<bool(const std::string& name)>;

/// A guess from the name alone, for listings that open nothing.
bool has_checkpoint_extension(const std::string& name);

/// The files among `names` that are checkpoints in their own right, and not the shards of another.
std::vector<std::string> main_files(std::vector<std::string> names, const Sniff& is_checkpoint);

/// The file that stands for a model folder, chosen as transformers would. Throws if there is none,
/// or if the choice is ambiguous.
std::string choose_main_file(const std::vector<std::string>& names, const Sniff& is_checkpoint);

}  // namespace tensord
