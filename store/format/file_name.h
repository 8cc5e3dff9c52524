// Classifies the files of a model's folder by their names: checkpoints, shards, training state and
// so on.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tensord {

using Names = std::vector<std::string>;

/// Whether the file of that name holds a checkpoint.
using Sniff = std::function<bool(const std::string& name)>;

bool has_checkpoint_extension(const std::string& name);

/// Whether it names a model in a format that is not served.
bool has_foreign_extension(const std::string& name);

/// Whether it names what a trainer saves beside a model, such as the optimiser's state.
bool is_training_state(const std::string& name);

/// Whether it names a data file of torch.distributed.checkpoint.
bool is_distributed_data(const std::string& name);

/// What describes the data files of such a checkpoint.
inline constexpr std::string_view kDistributedIndex = ".metadata";

/// Whether it names the file that lists a diffusers pipeline's components.
bool is_pipeline_index(const std::string& name);

/// Whether a path that a checkpoint gives for another file could lead out of its folder.
bool leaves_folder(const std::string& path);

/// Whether it is numbered like a shard, even as "00001-of-00001".
bool is_shard(const std::string& name);

/// Whether it names a shard that gives less than the model when opened by itself.
bool is_partial(const std::string& name);

/// The checkpoints among `names`, sorted, without training state and without the shards that
/// another file leads to.
Names main_files(Names names, const Sniff& is_checkpoint);

/// The files among `names` that hold the model of the shard `wanted`, split another way or not at
/// all. Empty if any shard of `wanted`'s own split is there.
Names other_split(const std::string& wanted, const Names& names);

/// The first few of `names` in sorted order, quoted, for a message.
std::string quote_some(Names names);

}  // namespace tensord
