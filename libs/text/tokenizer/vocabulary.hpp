// Tokens and their ids, in both directions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tokenizer/limits.hpp"

namespace snell::text {

class Vocabulary {
 public:
  Vocabulary() = default;
  Vocabulary(Vocabulary&&) = default;
  Vocabulary& operator=(Vocabulary&&) = default;

  void add(std::string token, size_t id) {
    require_at_most(id + 1, limits::tokens, "tokens");
    require_at_most(token.size(), limits::token_bytes, "bytes in a token");
    longest_ = std::max(longest_, token.size());
    const auto entry = ids_.insert_or_assign(std::move(token), id).first;
    if (id >= tokens_.size()) tokens_.resize(id + 1);
    tokens_[id] = &entry->first;
  }

  std::optional<int32_t> id_of(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Throws an Error that speaks of the token as its `role`.
  int32_t required_id(std::string_view token, std::string_view role) const {
    if (const auto id = id_of(token)) return *id;
    throw Error("the " + std::string(role) + " '" + std::string(token) +
                "' is not in the vocabulary");
  }

  /// Null if no token has this id.
  const std::string* token_of(int32_t id) const {
    return static_cast<size_t>(id) < tokens_.size() ? tokens_[id] : nullptr;
  }

  size_t count() const { return ids_.size(); }
  size_t id_limit() const { return tokens_.size(); }
  size_t longest() const { return longest_; }  // in bytes

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  std::vector<const std::string*> tokens_;  // keys of ids_
  size_t longest_ = 0;
};

}  // namespace snell::text
