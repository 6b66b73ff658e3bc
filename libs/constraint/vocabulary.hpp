// A model's tokens, arranged so that those which a constraint allows are found quickly.
#pragma once

#include <map>
#include <span>

#include "recognizer.hpp"
#include "snell/tokenizer.hpp"

namespace snell::constraint {

/// Bit `id % 32` of word `id / 32` is set if the token is allowed.
using Mask = std::vector<uint32_t>;

inline void allow(Mask& mask, int32_t id) { mask[id / 32] |= uint32_t{1} << id % 32; }

/// Tokens in a tree by their bytes, so that one refused byte rules out all that start alike.
class TokenTrie {
 public:
  /// The tokens `ids`, whose bytes `texts` has for the whole vocabulary.
  TokenTrie(const std::vector<std::string>& texts, std::vector<int32_t> ids);

  /// Adds the tokens that can be read from `state` to `mask`. It has those of at most `run`
  /// `plain_characters` already, and any that have no bytes.
  void allow_readable(Recognizer& recognizer, Recognizer::State state, int run, Mask& mask) const;

 private:
  /// The nodes are in depth-first order.
  struct Branch {
    uint32_t depth = 0;
    uint32_t end = 0;          ///< The node after its last descendant.
    uint32_t first_token = 0;  ///< Its tokens are in `ids_`, up to the next node's first.
    uint8_t byte = 0;
    /// The characters in the longest token here or below; 255 if any of them is not plain.
    uint8_t plain_length = 0;
  };

  std::vector<Branch> branches_;
  std::vector<int32_t> ids_;
  uint32_t deepest_ = 0;
};

/// Most tokens are short runs of `plain_characters`. Inside a JSON string their length alone
/// decides, and only the few others need to be tried.
class TokenSet {
 public:
  TokenSet(const std::vector<std::string>& texts, const std::vector<int32_t>& ids);

  /// The tokens that can be read from `state`.
  Mask readable(Recognizer& recognizer, Recognizer::State state) const;

 private:
  std::vector<Mask> plain_;  ///< For each length, the short runs that are no longer.
  TokenTrie all_;
  TokenTrie others_;  ///< Without the short runs.
};

/// Immutable, and shared by all of a model's sequences.
class Vocabulary {
 public:
  /// `size` is the number of the model's logits.
  Vocabulary(const Tokenizer& tokenizer, int64_t size, std::span<const int32_t> eos_ids);
  Vocabulary(const Vocabulary&) = delete;

  /// Some tokenizers drop the spaces of a text's first token, hence `is_first`.
  const std::string& text(int32_t id, bool is_first) const {
    return (is_first && first_ordinary_ ? first_texts_ : texts_)[id];
  }
  /// All tokens but the special ones.
  const TokenSet& ordinary(bool is_first) const {
    return is_first && first_ordinary_ ? *first_ordinary_ : *ordinary_;
  }
  const std::vector<int32_t>& eos_ids() const { return eos_ids_; }
  bool is_special(int32_t id) const { return is_special_[id]; }
  /// Whether decoding leaves it out, so that the token after it may still be a text's first.
  bool is_hidden(int32_t id) const { return is_hidden_[id]; }
  /// The special tokens that `text` starts with.
  std::vector<int32_t> specials_at_start(std::string_view text) const;

 private:
  void read_first_texts(const Tokenizer& tokenizer, const std::vector<int32_t>& ids);

  std::vector<std::string> texts_;
  std::vector<std::string> first_texts_;
  std::optional<TokenSet> ordinary_;
  std::optional<TokenSet> first_ordinary_;
  std::vector<int32_t> eos_ids_;
  std::vector<bool> is_special_;
  std::vector<bool> is_hidden_;
  std::multimap<std::string_view, int32_t> specials_;
  size_t longest_special_ = 0;
};

}  // namespace snell::constraint
