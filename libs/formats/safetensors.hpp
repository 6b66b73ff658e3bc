// The safetensors format. A file is an 8-byte length, a JSON header of that length giving each
// tensor's type, shape and byte range, and then the data, which those ranges cover exactly. A large
// model is split into such files, and an index says which of them holds each tensor.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint.hpp"

namespace snell {

inline constexpr const char* weights_file_name = "model.safetensors";
inline constexpr const char* index_file_name = "model.safetensors.index.json";

/// Maps a file and checks it against the format.
TensorEntries read_safetensors(const std::filesystem::path& path);

/// For each shard, named relative to the index's folder, the tensors to take from it.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

ShardIndex read_shard_index(const std::filesystem::path& path);

}  // namespace snell
