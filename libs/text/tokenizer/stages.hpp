// The steps around a tokenizer's model, whichever file they are described in.
//
// Text is rewritten and cut into words before the model sees it, and a token is rewritten to turn
// it back into bytes.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/pattern.hpp"

namespace snell::text {

using Rewrite = std::function<std::string(std::string_view text)>;

/// Throws Error once the text has grown further than any real tokenizer takes it.
Rewrite in_turn(std::vector<Rewrite> stages);
Rewrite replace(Pattern pattern, std::string content);
Rewrite prepend(std::string prefix);
/// Takes up to `left` copies of `character` from the start, and up to `right` from the end.
Rewrite strip(std::string character, size_t left, size_t right);

/// Byte-level vocabularies spell each byte as a visible character.
std::string spell_bytes(std::string_view bytes);
std::string read_spelled_bytes(std::string_view token);

/// SentencePiece's vocabularies have a token for each byte, such as <0x0A>.
std::string byte_token(char byte);
std::string read_byte_token(std::string_view token);

/// The first token has a rule of its own, since encoding may have put a space before the text.
struct Decoder {
  std::vector<Rewrite> first;
  std::vector<Rewrite> later;

  void add(const Rewrite& stage) {
    first.push_back(stage);
    later.push_back(stage);
  }
};

struct Word {
  std::string_view text;  // never empty
  bool is_at_start;       // nothing comes before it, not even an added token
};
using WordSink = std::function<void(Word word)>;
using PreTokenizer = std::function<void(Word word, const WordSink& emit)>;

PreTokenizer cut_in_turn(std::vector<PreTokenizer> stages);

/// What becomes of the delimiters when text is split.
enum class Behavior { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };
PreTokenizer split(Pattern pattern, Behavior behavior = Behavior::Isolated, bool invert = false);

/// For digits the reference asks Rust, which knows the numbers of Unicode 17 too.
inline constexpr std::string_view any_digit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";
inline constexpr std::string_view gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
PreTokenizer byte_level(bool add_prefix_space, bool use_regex);

/// Writes spaces as `mark`, and sees to it that the words which `scheme` names start with one.
enum class PrependScheme { Always, First, Never };
PreTokenizer metaspace(const std::string& mark, PrependScheme scheme, bool split_at_marks);

}  // namespace snell::text
