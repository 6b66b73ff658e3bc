#include <fmt/core.h>

#include <snell/error.hpp>
#include <snell/gguf.hpp>
#include <snell/tokenizer.hpp>
#include <utility>

#include "tokenizer/pipeline.hpp"
#include "unicode.hpp"

namespace snell {
namespace {

/// Runs `action`, and sees to it that any Error names the file.
auto naming(const std::string& file_name, const auto& action) {
  try {
    return action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(file_name + ":")) throw;
    throw Error(fmt::format("{}: {}", file_name, error.what()));
  }
}

std::vector<int32_t> ids_of(const text::Pipeline& pipeline, std::string_view text) {
  text::require_utf8(text, "the text to tokenize");
  std::vector<int32_t> ids;
  const text::WordSink encode_word = [&](text::Word word) { pipeline.model(word.text, ids); };
  naming(pipeline.file_name, [&] {
    pipeline.added_verbatim.encode(text, ids, [&](std::string_view raw) {
      const std::string normal = pipeline.normalize(raw);
      pipeline.added_normalized.encode(normal, ids, [&](std::string_view part) {
        const bool is_at_start = raw.data() == text.data() && part.data() == normal.data();
        pipeline.cut_words({part, is_at_start}, encode_word);
      });
    });
  });
  return ids;
}

Encoding prepared(const text::Pipeline& pipeline, const text::Layout& layout,
                  std::span<const int32_t> first, std::span<const int32_t> second,
                  size_t max_tokens) {
  if (const size_t special = text::count_tokens(layout); max_tokens <= special) {
    throw Error(fmt::format("a limit of {} tokens leaves no room beside the {} special ones",
                            max_tokens, special));
  }
  return text::fill_layout(layout, first, second, max_tokens, pipeline.truncation.on_left);
}

}  // namespace

struct Tokenizer::Pipeline : text::Pipeline {
  Pipeline(const std::filesystem::path& path, const auto&... source) {
    file_name = path.string();
    naming(file_name, [&] { text::read_pipeline(source..., *this); });
  }
};

Tokenizer::Tokenizer(const std::filesystem::path& file_or_folder, TokenizerOptions options)
    : pipeline_(std::make_shared<Pipeline>(text::tokenizer_file(file_or_folder), file_or_folder,
                                           options)) {}

Tokenizer::Tokenizer(const Gguf& gguf) : pipeline_(std::make_shared<Pipeline>(gguf.path(), gguf)) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  std::vector<int32_t> ids = ids_of(*pipeline_, text);
  if (!add_special_tokens) return ids;
  return prepare(ids, SIZE_MAX).ids;
}

Encoding Tokenizer::prepare(std::span<const int32_t> text, size_t max_tokens) const {
  return prepared(*pipeline_, pipeline_->layouts.single, text, {}, max_tokens);
}

Encoding Tokenizer::prepare(std::span<const int32_t> first, std::span<const int32_t> second,
                            size_t max_tokens) const {
  if (pipeline_->layouts.pair.empty()) {
    throw Error(pipeline_->file_name +
                ": a pair of texts needs one 'post_processor' that holds each of them once");
  }
  return prepared(*pipeline_, pipeline_->layouts.pair, first, second, max_tokens);
}

std::vector<int32_t> Tokenizer::encode_fitted(std::string_view text) const {
  const auto [max_tokens, cuts_on_left] = pipeline_->truncation;
  const text::Padding& padding = pipeline_->padding;
  std::vector<int32_t> ids = text::fill_layout(pipeline_->layouts.single, ids_of(*pipeline_, text),
                                               {}, max_tokens, cuts_on_left)
                                 .ids;

  size_t length = padding.length > 0 ? padding.length : ids.size();
  length = (length + padding.multiple - 1) / padding.multiple * padding.multiple;
  if (length > ids.size()) {
    ids.insert(padding.on_left ? ids.begin() : ids.end(), length - ids.size(), padding.id);
  }
  return ids;
}

std::string Tokenizer::bytes_of(int32_t id, bool skip_special_tokens, bool& is_first) const {
  const Pipeline& pipeline = *pipeline_;
  return naming(pipeline.file_name, [&] {
    if (!pipeline.decode_first) throw Error("it has no 'decoder' to turn ids into text");
    const std::string* token = pipeline.added_as_found.token_of(id);
    if (!token) token = pipeline.vocabulary.token_of(id);
    if (!token || (skip_special_tokens && pipeline.skipped.contains(id))) return std::string();
    const text::Rewrite& decode =
        std::exchange(is_first, false) ? pipeline.decode_first : pipeline.decode_later;
    return pipeline.literal.contains(id) ? *token : decode(*token);
  });
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  std::string bytes;
  bool is_first = true;
  for (int32_t id : ids) bytes += bytes_of(id, skip_special_tokens, is_first);
  return text::take_text(bytes, /*at_end=*/true);
}

std::string Tokenizer::token_bytes(int32_t id) const {
  bool is_first = false;
  return bytes_of(id, /*skip_special_tokens=*/false, is_first);
}

std::optional<int32_t> Tokenizer::id_of(std::string_view token) const {
  return pipeline_->id_of(token);
}

bool Tokenizer::is_special(int32_t id) const { return pipeline_->skipped.contains(id); }

size_t Tokenizer::size() const {
  return std::max(pipeline_->vocabulary.id_limit(), pipeline_->added.id_limit());
}

}  // namespace snell
