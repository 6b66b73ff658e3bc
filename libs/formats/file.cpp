#include "file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace snell {

namespace fs = std::filesystem;

Error file_error(const fs::path& path, std::string_view cause) {
  return Error(fmt::format("{}: {}", path.string(), cause));
}

Error errno_error(const fs::path& path, std::string_view action) {
  const std::string reason = std::generic_category().message(errno);
  return file_error(path, fmt::format("cannot {}: {}", action, reason));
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
