// `snell run`: one answer, or a chat.
#include <fmt/core.h>

#include <iostream>

#include "json.hpp"
#include "model.hpp"

namespace snell::cli {
namespace {

class Conversation {
 public:
  Conversation(const ModelArguments& model, const RunArguments& arguments, bool json)
      : model_(load_model(model)),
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

  /// The conversation so far, followed by the user's `text`. Throws if the model cannot take it.
  std::vector<int32_t> prompt_for(const std::string& text) const {
    std::vector<Message> messages = messages_;
    messages.push_back({"user", text});
    std::vector<int32_t> ids = raw_ ? model_.encode(text) : model_.encode_chat(messages);
    model_.check_prompt(ids);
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
    }
    return result.text;
  }

  void chat() {
    note("Ctrl-C cuts an answer short, and Ctrl-D ends the chat.");
    for (std::string line; std::cerr << "> ", std::getline(std::cin, line);) {
      if (line.empty()) continue;
      std::vector<int32_t> prompt;
      try {
        prompt = prompt_for(line);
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
  LanguageModel model_;
  GenerateOptions options_;
  bool raw_;
  bool json_;
  std::vector<Message> messages_;
};

}  // namespace

void run(const ModelArguments& model, const RunArguments& arguments, bool json) {
  Conversation conversation(model, arguments, json);
  // The prompt comes first, so that one that is refused costs no compiling.
  std::optional<std::vector<int32_t>> prompt;
  if (arguments.prompt || json || !stdin_is_terminal()) {
    prompt = conversation.prompt_for(arguments.prompt ? *arguments.prompt : read_stdin());
  }
  hint_if_untuned(compile_model(conversation.model(), model), model);
  if (prompt) {
    conversation.answer(*prompt);
  } else {
    conversation.chat();
  }
}

}  // namespace snell::cli
