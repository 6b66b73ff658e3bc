// All the parts of a tokenizer, and the two kinds of file that describe them.
#pragma once

#include <filesystem>
#include <unordered_set>

#include "tokenizer/added_tokens.hpp"
#include "tokenizer/layout.hpp"
#include "tokenizer/stages.hpp"
#include "tokenizer/vocabulary.hpp"

namespace snell {
class Gguf;
}

namespace snell::text {

/// Appends the ids of one word.
using Model = std::function<void(std::string_view word, std::vector<int32_t>& ids)>;

struct Truncation {
  size_t length = SIZE_MAX;
  bool on_left = false;
};

struct Padding {
  size_t length = 0;
  size_t multiple = 1;
  int32_t id = 0;
  bool on_left = false;
};

/// The model refers to the vocabulary, so a Pipeline is filled where it will stay.
struct Pipeline {
  Pipeline() = default;
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  std::optional<int32_t> id_of(std::string_view token) const {
    const auto id = added.id_of(token);
    return id ? id : vocabulary.id_of(token);
  }

  void set_decoder(Decoder decoder) {
    decode_first = in_turn(std::move(decoder.first));
    decode_later = in_turn(std::move(decoder.later));
  }

  std::string file_name;
  Vocabulary vocabulary;
  Vocabulary added;
  Vocabulary added_as_found;            // normalized, where they are looked for so
  std::unordered_set<int32_t> skipped;  // special tokens, which decoding may leave out
  std::unordered_set<int32_t> literal;  // added tokens that stand for their own text, undecoded

  // The steps of encoding, in order.
  AddedTokens added_verbatim;
  Rewrite normalize = in_turn({});
  AddedTokens added_normalized;
  PreTokenizer cut_words = cut_in_turn({});
  Model model;
  Truncation truncation;
  Layouts layouts;
  Padding padding;

  // Empty if the file has no decoder.
  Rewrite decode_first;
  Rewrite decode_later;
};

/// The tokenizer.json in a folder, or the file itself.
std::filesystem::path tokenizer_file(const std::filesystem::path& file_or_folder);

void read_pipeline(const std::filesystem::path& file_or_folder, TokenizerOptions options,
                   Pipeline& pipeline);
void read_pipeline(const Gguf& gguf, Pipeline& pipeline);

}  // namespace snell::text
