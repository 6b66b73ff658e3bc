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

void surround(std::vector<int32_t>& ids, const text::SpecialIds& special) {
  ids.insert(ids.begin(), special.before.begin(), special.before.end());
  ids.insert(ids.end(), special.after.begin(), special.after.end());
}

}  // namespace

struct Tokenizer::Pipeline : text::Pipeline {
  Pipeline(const std::filesystem::path& path, const auto& source) {
    file_name = path.string();
    naming(file_name, [&] { text::read_pipeline(source, *this); });
  }
};

Tokenizer::Tokenizer(const std::filesystem::path& file_or_folder)
    : pipeline_(std::make_shared<Pipeline>(text::tokenizer_file(file_or_folder), file_or_folder)) {}

Tokenizer::Tokenizer(const Gguf& gguf) : pipeline_(std::make_shared<Pipeline>(gguf.path(), gguf)) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  std::vector<int32_t> ids = ids_of(*pipeline_, text);
  if (add_special_tokens) surround(ids, pipeline_->special);
  return ids;
}

std::vector<int32_t> Tokenizer::encode_fitted(std::string_view text) const {
  const text::SpecialIds& special = pipeline_->special;
  const text::Truncation& truncation = pipeline_->truncation;
  const text::Padding& padding = pipeline_->padding;

  std::vector<int32_t> ids = ids_of(*pipeline_, text);
  const size_t taken = std::min(truncation.length, special.before.size() + special.after.size());
  const size_t kept = std::min(ids.size(), truncation.length - taken);
  if (truncation.on_left) ids.erase(ids.begin(), ids.end() - kept);
  ids.resize(kept);
  surround(ids, special);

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

size_t Tokenizer::size() const {
  return std::max(pipeline_->vocabulary.id_limit(), pipeline_->added.id_limit());
}

}  // namespace snell
