// Tokens and their ids, in both directions.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace snell::text {

class Vocabulary {
 public:
  /// Ids index an array, so a damaged file must not be able to name a huge one.
  static constexpr int32_t max_id = 1 << 24;

  Vocabulary() = default;
  Vocabulary(Vocabulary&&) = default;
  Vocabulary& operator=(Vocabulary&&) = default;

  void add(std::string token, int32_t id) {
    const auto entry = ids_.insert_or_assign(std::move(token), id).first;
    if (static_cast<size_t>(id) >= tokens_.size()) tokens_.resize(id + 1);
    tokens_[id] = &entry->first;
  }

  std::optional<int32_t> id_of(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Null if no token has this id.
  const std::string* token_of(int32_t id) const {
    return static_cast<size_t>(id) < tokens_.size() ? tokens_[id] : nullptr;
  }

  size_t count() const { return ids_.size(); }
  size_t id_limit() const { return tokens_.size(); }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  std::vector<const std::string*> tokens_;  // keys of ids_
};

}  // namespace snell::text
