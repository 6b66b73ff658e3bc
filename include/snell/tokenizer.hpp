// Text to token ids and back.
//
// A Tokenizer gives the ids that transformers' AutoTokenizer gives from a model's folder, the
// `tokenizers` library from a tokenizer.json alone, or llama.cpp from a GGUF file. A TextStream
// turns ids into text while they are still being generated.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace snell {

class Gguf;

/// What a model is given for a text, or for a pair of texts.
struct Encoding {
  std::vector<int32_t> ids;
  std::vector<int32_t> types;  ///< For each id, transformers' `token_type_ids`.
  size_t truncated = 0;        ///< How many of the texts' tokens were left out.
};

struct TokenizerOptions {
  bool lowercase = false;  ///< Before the file's own normalizer.
};

/// Immutable, cheap to copy, and safe to use from several threads.
class Tokenizer {
 public:
  /// A tokenizer.json, or a folder with one, whose tokenizer_config.json then counts too.
  /// Throws Error if a file is damaged or asks for something that is not supported.
  explicit Tokenizer(const std::filesystem::path& file_or_folder, TokenizerOptions options = {});
  explicit Tokenizer(const Gguf& gguf);

  /// `add_special_tokens` adds what the file puts around a text, such as BOS. A prompt from a chat
  /// template has those already. Throws Error if `text` is not UTF-8.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true) const;

  /// `encode`, then cut and padded if the file's `truncation` and `padding` say so.
  std::vector<int32_t> encode_fitted(std::string_view text) const;

  /// Adds the special tokens to a text that was encoded without them, and cuts the text so that all
  /// fit in `max_tokens`. Throws Error if the special tokens leave no room.
  Encoding prepare(std::span<const int32_t> text, size_t max_tokens) const;
  /// The same for two texts. The longer is cut first, as by transformers' `longest_first`.
  Encoding prepare(std::span<const int32_t> first, std::span<const int32_t> second,
                   size_t max_tokens) const;

  /// Always valid UTF-8: stray bytes become U+FFFD. Ids outside the vocabulary give nothing.
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens = true) const;

  /// What a token stands for inside a text, which may be only a part of a character.
  std::string token_bytes(int32_t id) const;

  /// The id of a token, spelled as in the file.
  std::optional<int32_t> id_of(std::string_view token) const;

  /// Whether it is one of the tokens that `decode` may skip.
  bool is_special(int32_t id) const;

  /// One more than the largest id, added tokens included.
  size_t size() const;

 private:
  friend class TextStream;
  struct Pipeline;

  /// What one token stands for, which may be only a part of a character. `is_first` is cleared
  /// unless the token is left out.
  std::string bytes_of(int32_t id, bool skip_special_tokens, bool& is_first) const;

  std::shared_ptr<const Pipeline> pipeline_;
};

/// Decodes one id at a time. Put together, the pieces are `decode`'s text up to the first stop.
class TextStream {
 public:
  /// Some tokenizers drop the space that a text starts with. To go on with a text and keep that
  /// space, give the ids so far as `continued`. After a special token a new text starts.
  explicit TextStream(const Tokenizer& tokenizer, std::vector<std::string> stops = {},
                      std::span<const int32_t> continued = {});

  /// The text that has become safe to show. An unfinished character and a possible start of a stop
  /// string are held back. Special tokens show nothing, but one that is a stop string stops.
  std::string push(int32_t id);

  /// Whether a stop string has appeared. Neither it nor anything after it is ever returned.
  bool stopped() const { return !stop_.empty(); }
  /// The stop string that has appeared, or else empty.
  const std::string& stop() const { return stop_; }

  /// What was still held back when generation ended.
  std::string finish();

 private:
  std::string release(bool at_end);

  Tokenizer tokenizer_;
  std::vector<std::string> stops_;
  std::string unfinished_;  // the first bytes of a character
  std::string held_;        // whole characters that a stop string starts with
  bool is_first_ = true;
  std::string stop_;
};

}  // namespace snell
