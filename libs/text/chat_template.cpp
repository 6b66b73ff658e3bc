#include <snell/chat_template.hpp>
#include <snell/formats.hpp>
#include <snell/gguf.hpp>

#include "formats/json.hpp"
#include "jinja/json.hpp"
#include "jinja/template.hpp"
#include "unicode.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using SpecialTokens = std::map<std::string, std::string>;

struct Source {
  std::string origin;  // for messages
  std::string text;
};

/// A model may have several templates, such as "default" and "tool_use".
using Sources = std::map<std::string, Source>;

/// Runs `action`, and puts `origin` before the message of any Error.
auto naming(std::string_view origin, const auto& action) {
  try {
    return action();
  } catch (const Error& error) {
    jinja::fail("{}: {}", origin, error.what());
  }
}

/// A broken link is there too: reading it gives a better message than passing it over.
bool is_present(const fs::path& file) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(file, ignored));
}

/// Empty if there is no such file.
json read_settings(const fs::path& file) {
  json settings = is_present(file) ? read_json_file(file) : json::object();
  if (!settings.is_object()) jinja::fail("{}: expected a JSON object", file.string());
  return settings;
}

Sources sources_in_own_files(const fs::path& folder) {
  Sources sources;
  const auto add = [&](const char* name, const fs::path& file) {
    if (is_present(file)) sources[name] = {file.string(), read_text_file(file)};
  };
  add("default", folder / "chat_template.jinja");
  add("default", folder / "additional_chat_templates" / "default.jinja");
  add("tool_use", folder / "additional_chat_templates" / "tool_use.jinja");
  return sources;
}

Sources sources_in_settings(const json& settings, const fs::path& file) {
  const auto entry = settings.find("chat_template");
  if (entry == settings.end() || entry->is_null()) return {};

  Sources sources;
  const auto add = [&](const json& name, const json& text) {
    if (!name.is_string() || !text.is_string()) {
      jinja::fail("{}: 'chat_template' must be a string or a list of named templates",
                  file.string());
    }
    sources[name] = {file.string() + ": chat_template", text};
  };
  if (entry->is_array()) {
    for (const json& named : *entry) {
      const bool is_whole = named.contains("name") && named.contains("template");
      add(is_whole ? named["name"] : json(), is_whole ? named["template"] : json());
    }
  } else if (entry->is_object()) {
    for (const auto& [name, text] : entry->items()) add(name, text);
  } else {
    add("default", *entry);
  }
  return sources;
}

/// A token is written as its text, or as an object with its text as "content".
void read_special_tokens(const json& settings, SpecialTokens& tokens) {
  for (const auto& [name, entry] : settings.items()) {
    if (name == "extra_special_tokens" && entry.is_object()) read_special_tokens(entry, tokens);
    if (!name.ends_with("_token")) continue;
    const json& content = entry.contains("content") ? entry["content"] : entry;
    if (content.is_string()) tokens[name] = content;
  }
}

SpecialTokens special_tokens_in(const fs::path& folder) {
  const json config = read_settings(folder / "tokenizer_config.json");
  // The older file has the last word, unless the config is of the kind that made it needless.
  SpecialTokens tokens;
  read_special_tokens(config, tokens);
  if (!config.contains("added_tokens_decoder")) {
    read_special_tokens(read_settings(folder / "special_tokens_map.json"), tokens);
  }
  return tokens;
}

SpecialTokens special_tokens_of(const Gguf& gguf) {
  const std::vector<std::string> vocabulary = gguf.texts("tokenizer.ggml.tokens");
  SpecialTokens tokens;
  for (const auto& [variable, role] : {std::pair{"bos_token", "bos"},
                                       {"eos_token", "eos"},
                                       {"unk_token", "unknown"},
                                       {"pad_token", "padding"}}) {
    const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
    const size_t id = gguf.contains(key) ? gguf.integer(key) : SIZE_MAX;
    if (id < vocabulary.size()) tokens[variable] = vocabulary[id];
  }
  return tokens;
}

/// Clients and templates differ on what a message's reasoning is called. As in transformers, it is
/// put under "reasoning_content", and under "thinking" too unless the message has that.
jinja::Value with_reasoning_aliases(const jinja::Value& message) {
  if (!message.is<jinja::Dict>()) return message;
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    const jinja::Value* reasoning = message.dict().find(name);
    if (!reasoning || !reasoning->is_given()) continue;
    jinja::Dict aliased;
    aliased.set("thinking", *reasoning);
    for (const auto& [key, value] : message.dict().entries()) aliased.set(key, value);
    aliased.set("reasoning_content", *reasoning);
    return aliased;
  }
  return message;
}

jinja::Dict parse_variables(std::string_view text) {
  jinja::Dict variables = jinja::parse_json(text).dict();
  const jinja::Value* given = variables.find("messages");
  if (!given || !given->is<jinja::List>()) return variables;
  jinja::List messages;
  for (const jinja::Value& message : given->list())
    messages.push_back(with_reasoning_aliases(message));
  variables.set("messages", std::move(messages));
  return variables;
}

}  // namespace

struct ChatTemplate::State {
  State(const Source& source, std::optional<Source> tool_use, const SpecialTokens& special_tokens)
      : origin(source.origin),
        usual(naming(origin, [&] { return jinja::Template(source.text); })),
        tool_use(std::move(tool_use)) {
    defaults.set("tools", jinja::None{});
    defaults.set("documents", jinja::None{});
    defaults.set("add_generation_prompt", false);
    for (const auto& [name, token] : special_tokens) {
      text::require_utf8(token, origin + ": " + name);
      defaults.set(name, token);
    }
  }

  std::string render(const jinja::Dict& given) const {
    jinja::Dict variables = defaults;
    for (const auto& [name, value] : given.entries()) variables.set(name, value);
    if (tool_use && variables.find("tools")->is_given()) {
      // Parsed only now, so that a fault in it does not stand in the way of plain chats.
      return naming(tool_use->origin,
                    [&] { return jinja::Template(tool_use->text).render(variables); });
    }
    return naming(origin, [&] { return usual.render(variables); });
  }

  std::string origin;
  jinja::Template usual;
  std::optional<Source> tool_use;
  jinja::Dict defaults;
};

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder) {
  return load(folder, folder);
}

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder,
                                               const fs::path& tokenizer_folder) {
  const fs::path config_file = folder / "tokenizer_config.json";
  const fs::path processor_file = folder / "chat_template.json";
  const json config = read_settings(config_file);

  Sources sources = sources_in_own_files(folder);
  if (sources.empty()) sources = sources_in_settings(config, config_file);
  if (sources.empty()) sources = sources_in_settings(read_settings(processor_file), processor_file);
  if (sources.empty()) return std::nullopt;
  if (!sources.contains("default")) {
    jinja::fail("{}: no template is named 'default'", sources.begin()->second.origin);
  }

  SpecialTokens tokens = special_tokens_in(tokenizer_folder);
  if (tokens.empty()) tokens = special_tokens_in(folder);

  std::optional<Source> tool_use;
  if (sources.contains("tool_use")) tool_use = sources.at("tool_use");
  return ChatTemplate(std::make_shared<State>(sources.at("default"), tool_use, tokens));
}

std::optional<ChatTemplate> ChatTemplate::load(const Gguf& gguf) {
  const auto source = [&](const std::string& key) -> std::optional<Source> {
    if (!gguf.contains(key)) return std::nullopt;
    return Source{gguf.path().string() + ": " + key, gguf.text(key)};
  };
  const std::optional<Source> usual = source("tokenizer.chat_template");
  if (!usual) return std::nullopt;
  return ChatTemplate(std::make_shared<State>(*usual, source("tokenizer.chat_template.tool_use"),
                                              special_tokens_of(gguf)));
}

ChatTemplate ChatTemplate::from_file(const fs::path& file, const fs::path& tokenizer_folder) {
  return ChatTemplate(std::make_shared<State>(Source{file.string(), read_text_file(file)},
                                              std::nullopt, special_tokens_in(tokenizer_folder)));
}

ChatTemplate ChatTemplate::from_file(const fs::path& file, const Gguf& gguf) {
  return ChatTemplate(std::make_shared<State>(Source{file.string(), read_text_file(file)},
                                              std::nullopt, special_tokens_of(gguf)));
}

ChatTemplate::ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

ChatTemplate::ChatTemplate(std::string_view source, const SpecialTokens& special_tokens)
    : state_(std::make_shared<State>(Source{"chat template", std::string(source)}, std::nullopt,
                                     special_tokens)) {}

std::string ChatTemplate::render(std::span<const Message> messages,
                                 bool add_generation_prompt) const {
  jinja::List entries;
  for (const Message& message : messages) {
    text::require_utf8(message.role, fmt::format("the role of message {}", entries.size() + 1));
    text::require_utf8(message.content, fmt::format("message {}", entries.size() + 1));
    jinja::Dict entry;
    entry.set("role", message.role);
    entry.set("content", message.content);
    entries.push_back(std::move(entry));
  }
  jinja::Dict variables;
  variables.set("messages", std::move(entries));
  variables.set("add_generation_prompt", add_generation_prompt);
  return state_->render(variables);
}

std::string ChatTemplate::render_json(std::string_view variables_json) const {
  return state_->render(
      naming("the chat template's variables", [&] { return parse_variables(variables_json); }));
}

}  // namespace snell
