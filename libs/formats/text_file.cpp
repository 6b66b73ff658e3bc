#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>

#include "file.hpp"
#include "snell/formats.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

constexpr size_t max_text_bytes = size_t{1} << 28;

// Read rather than mapped, so that a pipe such as /dev/stdin works too.
std::string read_all(const fs::path& path) {
  const Descriptor file(path, O_RDONLY);
  std::string content;
  std::array<char, 1 << 16> buffer;
  while (const ssize_t count = ::read(file.get(), buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) throw errno_error(path, "read");
    if (count < 0) continue;
    if (content.size() + count > max_text_bytes) {
      throw file_error(path, "is larger than the limit of 256 MiB for a text file");
    }
    content.append(buffer.data(), count);
  }
  return content;
}

void append_utf8(std::string& text, char32_t code) {
  constexpr std::array<char32_t, 4> lead = {0x00, 0xC0, 0xE0, 0xF0};
  const int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  text += static_cast<char>(lead[trailing] | (code >> (6 * trailing)));
  for (int i = trailing - 1; i >= 0; --i) {
    text += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3F));
  }
}

std::string from_utf16(const fs::path& path, std::string_view bytes, std::endian order) {
  const auto take_unit = [&]() -> char32_t {
    if (bytes.size() < 2) throw file_error(path, "the UTF-16 text ends inside a character");
    const auto first = static_cast<unsigned char>(bytes[0]);
    const auto second = static_cast<unsigned char>(bytes[1]);
    bytes.remove_prefix(2);
    return order == std::endian::little ? second << 8 | first : first << 8 | second;
  };
  std::string text;
  while (!bytes.empty()) {
    char32_t code = take_unit();
    if (code >= 0xD800 && code < 0xE000) {
      const char32_t low = take_unit();
      if (code >= 0xDC00 || low < 0xDC00 || low >= 0xE000) {
        throw file_error(path, "the UTF-16 text holds an unpaired surrogate");
      }
      code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::string read_text_file(const fs::path& path) {
  std::string content = read_all(path);
  reject_lfs_pointer(path, content);
  const std::string_view bytes = content;
  if (bytes.starts_with("\xFF\xFE")) return from_utf16(path, bytes.substr(2), std::endian::little);
  if (bytes.starts_with("\xFE\xFF")) return from_utf16(path, bytes.substr(2), std::endian::big);
  if (bytes.starts_with("\xEF\xBB\xBF")) content.erase(0, 3);
  return content;
}

}  // namespace snell
