// `snell run`: one answer, or a chat.
#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <fstream>
#include <iostream>

#include "json.hpp"
#include "model.hpp"
#include "serve/chat/layout.hpp"
#include "serve/chat/rules.hpp"
#include "snell/distributed.hpp"

namespace snell::cli {
namespace {

namespace fs = std::filesystem;

std::optional<Constraint> constraint_for(const RunArguments::Format& format) {
  if (format.json_object) return Constraint::json_object();
  if (format.regex) return Constraint::regex(*format.regex);
  if (format.grammar_file) return Constraint::grammar(read_text_file(*format.grammar_file));
  if (!format.json_schema) return std::nullopt;
  const std::string& schema = *format.json_schema;
  const size_t start = schema.find_first_not_of(" \t\r\n");
  const bool is_text = start == std::string::npos || schema[start] == '{';
  return Constraint::json_schema(is_text ? schema : read_text_file(schema));
}

class Conversation {
 public:
  Conversation(const ModelArguments& model, const RunArguments& arguments, bool json)
      : constraint_(constraint_for(arguments.format)),
        model_(load_model(model)),
        options_(arguments.generation),
        raw_(arguments.raw || !model_.has_chat_template()),
        json_(json) {
    options_.sampling = model.sampling;
    if (raw_ && arguments.system) {
      throw UsageError(fmt::format("--system needs a chat template, and {} has none", model.name));
    }
    if (raw_ && !arguments.raw) note("snell: the model has no chat template; continuing the text");
    if (arguments.system) messages_.push_back({"system", *arguments.system});
  }

  LanguageModel& model() { return model_; }

  /// Returns the prompt: the conversation so far, followed by the user's `text`. Throws if the
  /// model cannot take it.
  std::vector<int32_t> begin_turn(const std::string& text) {
    std::vector<Message> messages = messages_;
    messages.push_back({"user", text});
    std::vector<int32_t> ids = raw_ ? model_.encode(text) : model_.encode_chat(messages);
    model_.check_prompt(ids);
    options_.constraint = constraint_ && !raw_ ? constraint_after(messages) : constraint_;
    return ids;
  }

  /// Prints the answer to `prompt`, and returns its text. `guard`, if given, can cut it short.
  std::string answer(const std::vector<int32_t>& prompt, const InterruptGuard* guard = nullptr) {
    const Generation result = model_.generate(prompt, options_, [&](std::string_view text) {
      if (!json_ && !text.empty()) print_result(text);
      return !guard || !guard->interrupted();
    });
    const bool stopped = result.finish_reason == FinishReason::Stop;
    if (json_) {
      Json::object({{"text", result.text},
                    {"prompt_ids", prompt},
                    {"output_ids", result.ids},
                    {"finish_reason", stopped ? "stop" : "length"},
                    {"device", model_.device().name()}})
          .print();
    } else if (!result.text.ends_with('\n')) {
      print_result("\n");
    }
    if (!stopped && std::ssize(prompt) + std::ssize(result.ids) > model_.context()) {
      note(fmt::format("snell: the context of {} tokens is full; see --context", model_.context()));
    } else if (result.finish_reason == FinishReason::Length && !options_.max_tokens) {
      note("snell: the answer has reached the model's own limit on its length; see --max-tokens");
    }
    return result.text;
  }

  void chat() {
    note("Ctrl-C cuts an answer short, and Ctrl-D ends the chat.");
    for (std::string line; std::cerr << "> ", std::getline(std::cin, line);) {
      if (line.empty()) continue;
      std::vector<int32_t> prompt;
      try {
        prompt = begin_turn(line);
      } catch (const Error& error) {
        note(fmt::format("snell: {}", error.what()));  // A shorter message may still fit.
        continue;
      }
      const InterruptGuard guard(InterruptGuard::Deadline::None);
      messages_.push_back({"user", line});
      messages_.push_back({"assistant", answer(prompt, &guard)});
    }
    note("");
  }

 private:
  /// The model may think first, if its chat template lets it.
  std::optional<Constraint> constraint_after(const std::vector<Message>& messages) const {
    serve::Chat chat;
    for (const Message& message : messages)
      chat.messages.push_back({message.role, message.content});
    serve::AnswerSyntax syntax = serve::ChatLayout(*model_.chat_template()).lay_out(chat).syntax;
    return serve::constraint_on_answer(syntax, constraint_);
  }

  std::optional<Constraint> constraint_;  ///< Before the model, so that a refusal costs no loading.
  LanguageModel model_;
  GenerateOptions options_;
  bool raw_;
  bool json_;
  std::vector<Message> messages_;
};

/// Whether stdin has text, or has ended, within a second.
bool stdin_is_ready() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&input, 1, /*timeout=*/1000) > 0;
}

/// The folder in /proc of a process's parent. Empty if there is none.
fs::path parent_of(const fs::path& process) {
  std::ifstream status(process / "status");
  for (std::string name, id; status >> name && std::getline(status >> std::ws, id);) {
    if (name == "PPid:") return "/proc/" + id;
  }
  return {};
}

/// mpirun gives the first rank a pipe even where its own stdin is a terminal, so that pipe may
/// never end. This finds the ancestor that writes to the pipe, and looks at its stdin.
bool stdin_relays_terminal() {
  std::error_code error;
  const auto target = [&](const fs::path& link) { return fs::read_symlink(link, error).string(); };
  const std::string own = target("/proc/self/fd/0");
  if (!own.starts_with("pipe:")) return false;
  fs::path launcher = "/proc/self";
  // A script between the two has the same stdin as this process.
  while (!launcher.empty() && target(launcher / "fd/0") == own) launcher = parent_of(launcher);
  const std::string input = target(launcher / "fd/0");
  if (!input.starts_with("/dev/pts/") && !input.starts_with("/dev/tty")) return false;
  for (fs::directory_iterator file(launcher / "fd", error), end; file != end;
       file.increment(error)) {
    if (target(file->path()) == own) return true;
  }
  return false;
}

bool stdin_is_piped() {
  // nohup leaves stdin open for writing only.
  const int flags = fcntl(STDIN_FILENO, F_GETFL);
  if (flags < 0 || (flags & O_ACCMODE) == O_WRONLY || isatty(STDIN_FILENO)) return false;
  return distributed::World().size() == 1 || !stdin_relays_terminal();
}

/// What is piped or redirected into a command that has a --prompt too.
std::string read_piped_text() {
  // The first rank is the one that reads, so it decides for all.
  if (distributed::World().gather(stdin_is_piped() ? "piped" : "")[0].empty()) return "";
  if (!stdin_is_ready())
    note("snell: waiting for stdin, which follows --prompt; add </dev/null if there is none");
  return read_stdin();
}

/// --prompt, then a blank line, then stdin; or whichever of the two there is.
std::string read_prompt(const std::optional<std::string>& given) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  std::string piped = given ? read_piped_text() : read_stdin();
  if (piped.starts_with(byte_order_mark)) piped.erase(0, byte_order_mark.size());
  const std::string start = given.value_or("");
  return start + (start.empty() || piped.empty() ? "" : "\n\n") + piped;
}

}  // namespace

void run(const ModelArguments& model, const RunArguments& arguments, bool json) {
  Conversation conversation(model, arguments, json);
  // The prompt comes first, so that one that is refused costs no compiling.
  std::optional<std::vector<int32_t>> prompt;
  if (arguments.prompt || json || !stdin_is_terminal()) {
    prompt = conversation.begin_turn(read_prompt(arguments.prompt));
  }
  hint_if_untuned(compile_model(conversation.model(), model), model);
  if (prompt) {
    conversation.answer(*prompt);
  } else {
    conversation.chat();
  }
}

}  // namespace snell::cli
