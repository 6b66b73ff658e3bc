// One model's part of the Hugging Face cache, laid out as huggingface_hub lays it out:
//
//   models--OWNER--NAME/refs/REVISION           the commit that a branch or tag stood for
//                       blobs/ETAG              a file's content
//                       snapshots/COMMIT/FILE   a link to the blob
//                       .no_exist/COMMIT/FILE   marks a file that the commit lacks
//   .locks/models--OWNER--NAME/ETAG.lock        held while the blob is written
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace snell {

bool is_commit_hash(std::string_view text);

class HubCache {
 public:
  HubCache(const std::filesystem::path& root, std::string_view repository);

  std::optional<std::string> commit_of(const std::string& revision) const;
  std::filesystem::path snapshot(const std::string& commit) const;
  bool is_known_absent(const std::string& commit, const std::string& file) const;

  // These two only save later requests, so a cache that cannot be written is no error.
  void note_commit(const std::string& revision, const std::string& commit) const;
  void note_absent(const std::string& commit, const std::string& file) const;

  /// Puts a file into a snapshot. If its blob is missing, `complete` must finish the partial file
  /// that it is given. Other processes that want the same blob wait meanwhile.
  void add(const std::string& commit, const std::string& file, const std::string& etag,
           const std::function<void(const std::filesystem::path& partial)>& complete) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace snell
