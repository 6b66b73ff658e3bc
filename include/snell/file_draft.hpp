// A file that is being written, and then replaces its destination all at once.
//
// The draft has no name until it is complete, so a process that is killed leaves nothing behind.
// Some file systems, such as NFS, cannot do that. There it is named snell-TAG-RANDOM.partial from
// the start and locked while it is open, so that a later writer can tell that it was abandoned.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <random>
#include <span>
#include <string>
#include <system_error>

#include "snell/error.hpp"

namespace snell {

/// Every failure is an Error that reads "cannot write PATH: REASON", and leaves the old file.
class FileDraft {
 public:
  explicit FileDraft(std::filesystem::path destination)
      : destination_(std::move(destination)),
        folder_(destination_.has_parent_path() ? destination_.parent_path() : ".") {
    char host[256] = {};
    ::gethostname(host, sizeof host - 1);
    prefix_ = "snell-" + digits(std::hash<std::string>()(host / destination_.filename())) + "-";
    name_ = folder_ / (prefix_ + digits(std::random_device()()) + ".partial");

    // A file with no name can only be given one through /proc.
    if (::access("/proc/self/fd", X_OK) == 0)
      descriptor_ = ::open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    is_named_ = descriptor_ < 0;
    if (is_named_)
      descriptor_ = ::open(name_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    check(descriptor_ >= 0);
    ::flock(descriptor_, LOCK_EX);
    // A private file stays private.
    if (struct stat old{}; ::stat(destination_.c_str(), &old) == 0 && S_ISREG(old.st_mode))
      ::fchmod(descriptor_, old.st_mode & ACCESSPERMS);
  }
  FileDraft(const FileDraft&) = delete;
  FileDraft& operator=(const FileDraft&) = delete;
  ~FileDraft() {
    if (is_named_) ::unlink(name_.c_str());
    ::close(descriptor_);
  }

  void write(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
      check(written >= 0 || errno == EINTR);
      if (written > 0) bytes = bytes.subspan(written);
    }
  }
  void write(std::string_view text) const { write(std::as_bytes(std::span(text))); }

  /// Replaces the destination. For a file that can be made again: a power cut may damage it.
  void publish() {
    if (!is_named_) {
      const std::string own = "/proc/self/fd/" + std::to_string(descriptor_);
      check(::linkat(AT_FDCWD, own.c_str(), AT_FDCWD, name_.c_str(), AT_SYMLINK_FOLLOW) == 0);
      is_named_ = true;
    }
    check(std::rename(name_.c_str(), destination_.c_str()) == 0);
    is_named_ = false;
  }

  /// Replaces the destination, returns once it would survive a power cut, and removes the drafts
  /// that killed processes left in its folder.
  void publish_durably() {
    check(::fsync(descriptor_) == 0);
    publish();
    const int folder = ::open(folder_.c_str(), O_RDONLY | O_CLOEXEC);
    ::fsync(folder);
    ::close(folder);
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder_, error), end; !error && entry != end;
         entry.increment(error)) {
      if (is_draft(entry->path())) remove_if_abandoned(entry->path());
    }
  }

  static bool is_draft(const std::filesystem::path& path) {
    const std::string name = path.filename();
    int length = 0;
    std::sscanf(name.c_str(), "snell-%*16[0-9a-f]-%*16[0-9a-f].partial%n", &length);
    return length == 47 && name.size() == 47;
  }

 private:
  static std::string digits(unsigned long long number) {
    char text[17] = {};
    std::snprintf(text, sizeof text, "%016llx", number);
    return text;
  }

  void check(bool succeeded) const {
    if (succeeded) return;
    const std::string reason = std::generic_category().message(errno);
    throw Error("cannot write " + destination_.string() + ": " + reason);
  }

  /// Removes a draft that no process has locked. Another host's lock may not be visible here, so a
  /// draft must also be an hour old, unless this host made it for this destination. An empty draft
  /// may be about to be locked, so it too must be that old.
  void remove_if_abandoned(const std::filesystem::path& draft) const {
    const int other = ::open(draft.c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (other < 0) return;
    if (struct stat status{}; ::fstat(other, &status) == 0) {
      using Clock = std::chrono::system_clock;
      const bool is_old =
          Clock::now() - Clock::from_time_t(status.st_mtime) > std::chrono::hours(1);
      const bool is_own = status.st_size > 0 && draft.filename().string().starts_with(prefix_);
      if ((is_own || is_old) && ::flock(other, LOCK_EX | LOCK_NB) == 0) ::unlink(draft.c_str());
    }
    ::close(other);
  }

  std::filesystem::path destination_, folder_, name_;
  std::string prefix_;  ///< Of the names of this host's drafts for this destination.
  int descriptor_ = -1;
  bool is_named_ = false;
};

}  // namespace snell
