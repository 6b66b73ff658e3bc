// Binary serialisation. A number is stored as it is in memory, a list as its length and its items,
// and a struct as the fields that `fields(visit)` or `fields_of(visit, value)` passes to the
// visitor.
#pragma once

#include <cstring>
#include <optional>
#include <utility>

#include "graph/base.hpp"

namespace snell {

/// Moves fields to or from `bytes`.
template <bool Reads>
struct Codec {
  static constexpr bool reads = Reads;
  std::string bytes;
  size_t at = 0;

  void operator()(auto&... fields) { (move(fields), ...); }

  void raw(void* data, size_t count) {
    if (!Reads) return void(bytes.append(static_cast<const char*>(data), count));
    require(count);
    std::memcpy(data, bytes.data() + std::exchange(at, at + count), count);
  }

  void require(size_t count) const {
    if (Reads && count > bytes.size() - at) fail("a message or a description is cut short");
  }

  template <class T>
  void move(std::optional<T>& field) {
    bool is_set = field.has_value();
    move(is_set);
    if (is_set) move(field ? *field : field.emplace());
  }

  template <class T>
  void move(T& field) {
    if constexpr (requires { fields_of(*this, field); }) {
      fields_of(*this, field);
    } else if constexpr (requires { field.fields(*this); }) {
      field.fields(*this);
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      raw(&field, sizeof(field));
    } else {
      uint64_t size = field.size();
      move(size);
      require(size);
      field.resize(size);
      if constexpr (std::is_same_v<T, std::string>) return raw(field.data(), size);
      for (auto& item : field) move(item);
    }
  }
};

std::string encode(auto&&... fields) {
  Codec<false> writer;
  writer(fields...);
  return std::move(writer.bytes);
}

}  // namespace snell
