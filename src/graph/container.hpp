// What graph files and compiled files share. The first line is `snell KIND VERSION BYTES CHECKSUM`.
// That many bytes of description follow, and then the data of the tensors that it describes.
#pragma once

#include <cstdio>
#include <filesystem>
#include <functional>

#include "graph/base.hpp"
#include "snell/buffer.hpp"

namespace snell {

struct FileFormat {
  std::string_view kind;
  int version;
  size_t longest_description;
};

/// The bytes of a buffer, which must be on the host.
std::string_view raw_bytes(const Buffer& host);
inline std::string checksum(std::string_view bytes) { return hex(hash_text(bytes)); }

/// Replaces the file atomically, and returns once it would survive a power cut.
void write_container(const std::filesystem::path& path, const FileFormat& format,
                     std::string_view description, const std::vector<Buffer>& data);

class Container {
 public:
  /// Opens the file and calls `use`. An Error from `use` is thrown again with the file's name.
  static void open(const std::filesystem::path& path, const FileFormat& format,
                   const std::function<void(Container&)>& use);

  /// The version of the format that the file was written in.
  int version() const { return version_; }
  const std::string& description() const { return description_; }
  /// The next tensor, on the host.
  Buffer read(DType type, const std::vector<int64_t>& shape, std::string_view expected_checksum);
  void expect_end() const;

 private:
  Container(std::FILE* file, uintmax_t size, const FileFormat& format);
  void require(double bytes) const;
  void fill(void* to, size_t bytes, std::string_view expected, std::string_view what);

  std::FILE* file_;
  uintmax_t unread_;
  int version_ = 0;
  std::string description_;
};

/// Reads the words of a text. Each word is followed by one byte of white space.
struct WordReader {
  std::string_view rest;

  std::string_view take(size_t length);
  std::string_view word() { return take(rest.find_first_of(" \n")); }
  int64_t number();
  /// Reads a number in [0, limit).
  size_t count(size_t limit);
};

}  // namespace snell
