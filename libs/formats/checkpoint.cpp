#include "checkpoint.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "file.hpp"
#include "safetensors.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

fs::path find_weights(const fs::path& folder) {
  for (const char* name : {weights_file_name, index_file_name}) {
    if (has_file(folder / name)) return folder / name;
  }
  for (const char* name : {"pytorch_model.bin.index.json", "pytorch_model.bin"}) {
    if (has_file(folder / name)) {
      throw file_error(folder / name,
                       "Snell does not read pickled weights; load the model in transformers and "
                       "call save_pretrained() to convert them to safetensors");
    }
  }
  throw file_error(folder,
                   fmt::format("has neither {} nor {}", weights_file_name, index_file_name));
}

TensorEntries read_shards(const fs::path& index) {
  TensorEntries entries;
  TensorEntries unlisted;  // transformers loads these too.
  for (const auto& [shard_name, names] : read_shard_index(index)) {
    const fs::path shard = index.parent_path() / shard_name;
    TensorEntries in_shard = read_safetensors(shard);
    for (const std::string& name : names) {
      if (!in_shard.contains(name)) {
        throw file_error(shard, fmt::format("has no tensor '{}', though {} says so", name,
                                            index.filename().string()));
      }
      entries.insert(in_shard.extract(name));
    }
    unlisted.merge(in_shard);
  }
  entries.merge(unlisted);
  return entries;
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& folder_or_file) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(folder_or_file, ignored);
  const fs::path file = is_folder ? find_weights(folder_or_file) : folder_or_file;
  auto entries = file.extension() == ".json" ? read_shards(file) : read_safetensors(file);
  contents_ = std::make_shared<Contents>(Contents{file, std::move(entries)});
}

bool Checkpoint::contains(std::string_view name) const { return contents_->entries.contains(name); }

StoredTensor Checkpoint::get(std::string_view name) const {
  const auto found = contents_->entries.find(name);
  if (found == contents_->entries.end()) {
    throw file_error(contents_->file, fmt::format("has no tensor '{}'", name));
  }
  const auto& [tensor, unsupported_type] = found->second;
  if (unsupported_type) {
    throw file_error(tensor.file,
                     fmt::format("tensor '{}' has type {}, which Snell does not support", name,
                                 *unsupported_type));
  }
  return tensor;
}

StoredTensor Checkpoint::get(std::string_view name,
                             const std::vector<int64_t>& expected_shape) const {
  StoredTensor tensor = get(name);
  if (tensor.shape != expected_shape) {
    throw file_error(tensor.file, fmt::format("tensor '{}' has shape {}, but {} was expected", name,
                                              tensor.shape, expected_shape));
  }
  return tensor;
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  names.reserve(contents_->entries.size());
  for (const auto& [name, entry] : contents_->entries) names.push_back(name);
  return names;
}

}  // namespace snell
