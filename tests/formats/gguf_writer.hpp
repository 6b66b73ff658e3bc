// Lays out GGUF files byte by byte, sound or not.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace snell {

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline std::string raw_text(const std::string& text) { return raw<uint64_t>(text.size()) + text; }

struct GgufWriter {
  // The format's codes for some types of metadata, and of tensors.
  static constexpr uint32_t u16 = 2, u32 = 4, i32 = 5, f32 = 6, boolean = 7, text = 8, list = 9;
  static constexpr uint32_t f32_tensor = 0, q8_0_tensor = 8;

  GgufWriter& key(const std::string& name, uint32_t type, const std::string& bytes) {
    keys.push_back(raw_text(name) + raw(type) + bytes);
    return *this;
  }

  GgufWriter& list_key(const std::string& name, uint32_t type, uint64_t count,
                       const std::string& bytes) {
    return key(name, list, raw(type) + raw(count) + bytes);
  }

  /// `extents` are in the file's order, the innermost first.
  GgufWriter& record(const std::string& name, const std::vector<int64_t>& extents, uint32_t type,
                     uint64_t offset) {
    std::string row = raw_text(name) + raw<uint32_t>(extents.size());
    for (const int64_t extent : extents) row += raw(extent);
    records.push_back(row + raw(type) + raw(offset));
    return *this;
  }

  GgufWriter& tensor(const std::string& name, const std::vector<int64_t>& extents, uint32_t type,
                     const std::string& bytes) {
    pad(data);
    record(name, extents, type, data.size());
    data += bytes;
    return *this;
  }

  std::string str() const {
    std::string file =
        "GGUF" + raw(version) + raw<uint64_t>(records.size()) + raw<uint64_t>(keys.size());
    for (const std::string& entry : keys) file += entry;
    for (const std::string& entry : records) file += entry;
    if (!records.empty()) pad(file);
    return file + data;
  }

  void pad(std::string& bytes) const {
    while (bytes.size() % alignment != 0) bytes += '\0';
  }

  uint32_t version = 3;
  size_t alignment = 32;
  std::vector<std::string> keys;
  std::vector<std::string> records;
  std::string data;
};

}  // namespace snell
