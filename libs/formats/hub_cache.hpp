// One model's part of the Hugging Face cache, laid out as huggingface_hub lays it out:
//
//   models--OWNER--NAME/refs/REVISION           the commit that a branch or tag stood for
//                       blobs/ETAG              a file's content
//                       snapshots/COMMIT/FILE   a link to the blob
//                       .no_exist/COMMIT/FILE   marks a file that the commit lacks
//   .locks/models--OWNER--NAME/ETAG.lock        held while the blob is written
//
// Snell adds files of its own under models--OWNER--NAME:
//
//   blobs/ETAG.snell.incomplete   the first bytes of a blob
//   blobs/ETAG.changed-TIME       a file that no longer matched its ETag, and was replaced
//   .snell_checked/ETAG           the content's size and time when it matched its ETag
//   .snell_etags/COMMIT/FILE      the ETag of a snapshot's file that is not a link
//
// Other clients write their partial files out of order, so those are never resumed.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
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
  /// Whether the snapshot has the file, undamaged. A blob is read only if it has changed since it
  /// was last checked, and a damaged one gets a warning.
  bool holds(const std::string& commit, const std::string& file) const;
  /// Whether the snapshot has the file itself in place of a link, and its ETag is not known. Until
  /// `note_etag` gives that, `holds` takes the file on trust.
  bool lacks_etag(const std::string& commit, const std::string& file) const;
  bool is_known_absent(const std::string& commit, const std::string& file) const;

  // These three only save later requests, so a cache that cannot be written is no error.
  void note_commit(const std::string& revision, const std::string& commit) const;
  void note_absent(const std::string& commit, const std::string& file) const;
  void note_etag(const std::string& commit, const std::string& file, const std::string& etag) const;

  /// Puts a file into a snapshot. If its blob is missing or damaged, `complete` must finish and
  /// check the partial file that it is given. Other processes that want the same blob wait
  /// meanwhile.
  void add(const std::string& commit, const std::string& file, const std::string& etag,
           const std::function<void(const std::filesystem::path& partial)>& complete) const;

 private:
  /// Empty if it is not known.
  std::string etag_of(const std::string& commit, const std::string& file) const;
  bool is_sound(const std::string& etag, const std::filesystem::path& file) const;
  void note_checked(const std::string& etag, const std::string& stamp) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
  mutable std::map<std::string, bool> checked_;  ///< By ETag and stamp, for a read-only cache.
  mutable std::map<std::filesystem::path, std::string> etags_;  ///< Likewise, by the file's path.
};

}  // namespace snell
