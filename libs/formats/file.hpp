// Opening, mapping and writing files. Every reader goes through here, so that a missing file, a
// folder or a Git LFS pointer is reported in the same way whatever the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "snell/error.hpp"

namespace snell {

/// An error that reads "PATH: CAUSE".
Error file_error(const std::filesystem::path& path, std::string_view cause);

/// The same, with the system's words for `errno` after the action that failed.
Error errno_error(const std::filesystem::path& path, std::string_view action);

/// For a file that has `size` bytes, and by its own account at least `needed`.
Error cut_off(const std::filesystem::path& path, uint64_t size, uint64_t needed);

/// Writes a line to stderr.
void print_warning(std::string_view message);

/// Whether a name from outside, joined to a folder, stays inside that folder.
bool stays_inside(const std::filesystem::path& name);

/// Whether there is a file at `path`. A broken link or an unreadable folder counts as none.
bool has_file(const std::filesystem::path& path);

/// Owns an open file descriptor.
class Descriptor {
 public:
  /// Takes the flags of open(2).
  Descriptor(const std::filesystem::path& path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return descriptor_; }
  void write(std::span<const std::byte> bytes) const;
  /// Returns once what was written would survive a power cut.
  void sync() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// Replaces a file with the concatenation of `pieces`, all at once.
void write_atomically(const std::filesystem::path& path,
                      const std::vector<std::span<const std::byte>>& pieces);

/// Refuses the stub that a clone without Git LFS leaves in place of a large file.
void reject_lfs_pointer(const std::filesystem::path& path, std::string_view content);

/// A file's bytes, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {static_cast<std::byte*>(data_), size_}; }
  std::string_view text() const { return {static_cast<char*>(data_), size_}; }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace snell
