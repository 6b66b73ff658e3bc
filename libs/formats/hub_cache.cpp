#include "hub_cache.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <ctime>
#include <fstream>

#include "etag.hpp"
#include "file.hpp"
#include "http.hpp"
#include "snell/file_draft.hpp"
#include "snell/formats.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

std::string folder_name(std::string_view repository) {
  std::string name = "models--";
  for (const char c : repository) name += c == '/' ? "--" : std::string(1, c);
  return name;
}

void make_parent(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) {
    throw file_error(path.parent_path(), "cannot create this folder: " + error.message() +
                                             "; set HF_HUB_CACHE to keep models elsewhere");
  }
}

void try_to_write(const fs::path& path, std::string_view text, bool durably = false) {
  try {
    make_parent(path);
    FileDraft draft(path);
    draft.write(text);
    durably ? draft.publish_durably() : draft.publish();
  } catch (const Error&) {
    // The next run finds it out again.
  }
}

/// A file's size and time. Without a fraction of a second, which archives and container images
/// drop, it is a prefix of the stamp that the file had before.
std::string stamp_of(const fs::path& file) {
  struct stat status {};
  if (::stat(file.c_str(), &status) != 0) throw errno_error(file, "read");
  const long fraction = status.st_mtim.tv_nsec;
  return fmt::format("{} {}.{}", status.st_size, status.st_mtim.tv_sec,
                     fraction == 0 ? "" : fmt::format("{:09}", fraction));
}

/// A file may differ from its checksum because somebody edited it, so it is moved beside `blob`.
void set_aside(const fs::path& file, const fs::path& blob) {
  std::error_code error;
  if (!fs::is_regular_file(fs::symlink_status(file, error))) return;
  fs::path kept;
  for (std::time_t time = std::time(nullptr); kept.empty() || has_file(kept); time++)
    kept = fmt::format("{}.changed-{}", blob.string(), time);
  if (::rename(file.c_str(), kept.c_str()) != 0) throw errno_error(kept, "create");
  print_warning("the file that did not match its checksum is kept as " + kept.string() +
                "; delete it unless it holds your own edits");
}

void link_to_blob(const fs::path& link, const fs::path& blob) {
  std::error_code error;
  fs::remove(link, error);  // A broken link may be in the way.
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  // On a file system without links, the snapshot holds the file itself.
  if (error) fs::rename(blob, link, error);
  if (error) throw file_error(link, "cannot create: " + error.message());
}

}  // namespace

bool is_commit_hash(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

HubCache::HubCache(const fs::path& root, std::string_view repository)
    : folder_(root / folder_name(repository)), locks_(root / ".locks" / folder_name(repository)) {}

std::optional<std::string> HubCache::commit_of(const std::string& revision) const {
  if (is_commit_hash(revision)) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  if (!has_file(ref)) return std::nullopt;
  const std::string commit(trim(read_text_file(ref)));
  return is_commit_hash(commit) ? std::optional(commit) : std::nullopt;
}

fs::path HubCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

bool HubCache::holds(const std::string& commit, const std::string& file) const {
  const fs::path link = snapshot(commit) / file;
  if (!has_file(link)) return false;
  const std::string etag = etag_of(commit, file);
  return etag.empty() || is_sound(etag, link);
}

bool HubCache::lacks_etag(const std::string& commit, const std::string& file) const {
  return has_file(snapshot(commit) / file) && etag_of(commit, file).empty();
}

std::string HubCache::etag_of(const std::string& commit, const std::string& file) const {
  const fs::path link = snapshot(commit) / file;
  std::error_code error;
  std::string etag = fs::read_symlink(link, error).filename();
  if (!error) return etag;
  if (etags_.contains(link)) return etags_.at(link);
  std::getline(std::ifstream(folder_ / ".snell_etags" / commit / file), etag);
  return etag;
}

void HubCache::note_etag(const std::string& commit, const std::string& file,
                         const std::string& etag) const {
  if (!lacks_etag(commit, file)) return;
  etags_[snapshot(commit) / file] = etag;
  try_to_write(folder_ / ".snell_etags" / commit / file, etag);
}

bool HubCache::is_sound(const std::string& etag, const fs::path& file) const {
  const std::string stamp = stamp_of(file);
  std::string recorded;
  std::getline(std::ifstream(folder_ / ".snell_checked" / etag), recorded);
  if (recorded.starts_with(stamp)) return true;
  const auto [entry, is_new] = checked_.try_emplace(etag + stamp, false);
  if (!is_new) return entry->second;
  entry->second = matches_etag(file, etag);
  if (entry->second) {
    note_checked(etag, stamp);
  } else {
    print_warning(file.string() +
                  " does not match its checksum, and must be downloaded again. To run files that "
                  "you have edited, copy them to a folder and give that as the model");
  }
  return entry->second;
}

void HubCache::note_checked(const std::string& etag, const std::string& stamp) const {
  try_to_write(folder_ / ".snell_checked" / etag, stamp);
}

// An empty mark does not say who answered 404. It may have been a proxy.
bool HubCache::is_known_absent(const std::string& commit, const std::string& file) const {
  std::error_code error;
  return fs::file_size(folder_ / ".no_exist" / commit / file, error) > 0 && !error;
}

void HubCache::note_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit)
    try_to_write(folder_ / "refs" / revision, commit, /*durably=*/true);
}

void HubCache::note_absent(const std::string& commit, const std::string& file) const {
  try_to_write(folder_ / ".no_exist" / commit / file, "EntryNotFound\n");
}

void HubCache::add(const std::string& commit, const std::string& file, const std::string& etag,
                   const std::function<void(const fs::path&)>& complete) const {
  const fs::path link = snapshot(commit) / file;
  const fs::path blob = folder_ / "blobs" / etag;
  const fs::path lock_path = locks_ / (etag + ".lock");
  for (const fs::path& path : {link, blob, lock_path}) make_parent(path);

  // The lock ends with the descriptor, so a killed process leaves none behind. A file system
  // without locks refuses; a single process is still safe there.
  const Descriptor lock(lock_path, O_RDWR | O_CREAT);
  while (::flock(lock.get(), LOCK_EX) != 0 && errno == EINTR) {
  }
  if (holds(commit, file)) return;
  if (!has_file(blob) || !is_sound(etag, blob)) {
    const fs::path partial = blob.string() + ".snell.incomplete";
    complete(partial);
    set_aside(blob, blob);
    if (::rename(partial.c_str(), blob.c_str()) != 0) throw errno_error(blob, "create");
    note_checked(etag, stamp_of(blob));
  }
  set_aside(link, blob);
  link_to_blob(link, blob);
  note_etag(commit, file, etag);
  std::error_code ignored;
  fs::remove(folder_ / ".no_exist" / commit / file, ignored);
}

}  // namespace snell
