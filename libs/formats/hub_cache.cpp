#include "hub_cache.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

#include "file.hpp"
#include "http.hpp"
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

void try_to_write(const fs::path& path, std::string_view text) {
  try {
    make_parent(path);
    write_atomically(path, {std::as_bytes(std::span(text))});
  } catch (const Error&) {
    // The next run asks the Hub again.
  }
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

bool HubCache::is_known_absent(const std::string& commit, const std::string& file) const {
  return has_file(folder_ / ".no_exist" / commit / file);
}

void HubCache::note_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) try_to_write(folder_ / "refs" / revision, commit);
}

void HubCache::note_absent(const std::string& commit, const std::string& file) const {
  try_to_write(folder_ / ".no_exist" / commit / file, "");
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
  if (has_file(link)) return;
  if (!has_file(blob)) {
    const fs::path partial = blob.string() + ".incomplete";
    complete(partial);
    if (::rename(partial.c_str(), blob.c_str()) != 0) throw errno_error(blob, "create");
  }
  link_to_blob(link, blob);
}

}  // namespace snell
