#include "file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "snell/file_draft.hpp"

namespace snell {

namespace fs = std::filesystem;

Error file_error(const fs::path& path, std::string_view cause) {
  return Error(fmt::format("{}: {}", path.string(), cause));
}

Error errno_error(const fs::path& path, std::string_view action) {
  const std::string reason = std::generic_category().message(errno);
  return file_error(path, fmt::format("cannot {}: {}", action, reason));
}

Error cut_off(const fs::path& path, uint64_t size, uint64_t needed) {
  return file_error(path,
                    fmt::format("is cut off: it has {} bytes and needs at least {}; if it was "
                                "downloaded, delete it and download it again",
                                size, needed));
}

void print_warning(std::string_view message) {
  std::fputs(fmt::format("snell: warning: {}\n", message).c_str(), stderr);
}

bool stays_inside(const fs::path& name) {
  return name.is_relative() && name.has_filename() &&
         std::find(name.begin(), name.end(), "..") == name.end();
}

bool has_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

Descriptor::Descriptor(const fs::path& path, int flags)
    : path_(path), descriptor_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw errno_error(path, "open");
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    ::close(descriptor_);
    throw file_error(path, "is a folder, not a file");
  }
}

Descriptor::~Descriptor() { ::close(descriptor_); }

void Descriptor::write(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) throw errno_error(path_, "write");
    if (written > 0) bytes = bytes.subspan(written);
  }
}

void Descriptor::sync() const {
  if (::fsync(descriptor_) != 0) throw errno_error(path_, "write");
}

void write_atomically(const fs::path& path, const std::vector<std::span<const std::byte>>& pieces) {
  FileDraft draft(path);
  for (const auto piece : pieces) draft.write(piece);
  draft.publish_durably();
}

void reject_lfs_pointer(const fs::path& path, std::string_view content) {
  if (content.starts_with("version https://git-lfs.github.com/spec/")) {
    throw file_error(path, "is a Git LFS pointer, not the file itself; run `git lfs pull` there");
  }
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file(path, O_RDONLY);
  const off_t size = ::lseek(file.get(), 0, SEEK_END);
  if (size < 0) throw errno_error(path, "read");
  if (size == 0) return;  // mmap refuses an empty range.
  size_ = size;
  data_ = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data_ == MAP_FAILED) throw errno_error(path, "map");
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

}  // namespace snell
