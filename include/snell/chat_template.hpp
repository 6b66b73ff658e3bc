// A conversation as the prompt that a model was trained on.
//
// Chat models ship a Jinja template that lays out their messages. ChatTemplate renders it as
// transformers' `apply_chat_template` does.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace snell {

class Gguf;

struct Message {
  std::string role;
  std::string content;
};

/// Immutable, cheap to copy, and safe to use from several threads.
class ChatTemplate {
 public:
  /// The template of the model in `folder`, or nothing if it has none.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder);
  /// The same, with the special tokens of the tokenizer in another folder, if that names any.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder,
                                          const std::filesystem::path& tokenizer_folder);
  static std::optional<ChatTemplate> load(const Gguf& gguf);
  /// The template in a Jinja file, with a model's special tokens.
  static ChatTemplate from_file(const std::filesystem::path& file,
                                const std::filesystem::path& tokenizer_folder);
  static ChatTemplate from_file(const std::filesystem::path& file, const Gguf& gguf);

  /// `special_tokens` become variables, such as `bos_token`. Throws Error on a syntax error.
  explicit ChatTemplate(std::string_view source,
                        const std::map<std::string, std::string>& special_tokens = {});

  /// The prompt holds its own special tokens: encode it with `add_special_tokens = false`.
  std::string render(std::span<const Message> messages, bool add_generation_prompt = true) const;

  /// Renders with the members of a JSON object as variables: `messages`, `tools`,
  /// `add_generation_prompt` (false unless given) and whatever else the template reads. A message's
  /// `reasoning_content`, `thinking` or `reasoning` is there under the first two of those names.
  std::string render_json(std::string_view variables_json) const;

 private:
  struct State;
  explicit ChatTemplate(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace snell
