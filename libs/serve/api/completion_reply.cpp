#include "serve/api/completion_reply.hpp"

#include <ctime>

#include "serve/api/logprobs.hpp"

namespace snell::serve {
namespace {

class CompletionReply final : public Reply {
 public:
  CompletionReply(const ServedModel& served, std::shared_ptr<const Task> task,
                  const CompletionStyle& style)
      : tokenizer_(served.model.tokenizer()),
        task_(std::move(task)),
        style_(style),
        choices_(task_->prompts.size() * task_->n, Choice{LogprobWriter(tokenizer_)}),
        head_({{"id", fresh_id(style.is_chat ? "chatcmpl-" : "cmpl-")},
               {"object", !style.is_chat  ? "text_completion"
                          : task_->stream ? "chat.completion.chunk"
                                          : "chat.completion"},
               {"created", std::time(nullptr)},
               {"model", served.name}}) {}

  std::string begin(const Usage&) override { return ""; }

  std::string tell(size_t index, News news) override {
    const bool shows_tokens = task_->options.logprobs || style_.shows_ids || !tokenizer_;
    const bool shows_prompt =
        !choices_[index].has_started && (style_.echo || style_.prompt_alternatives);
    if (!shows_tokens && !shows_prompt && news.pieces.empty() && news.ending == Ending::None)
      return "";
    return event(envelope(OrderedJson::array({choice(index, news)}), nullptr));
  }

  std::string end(const Usage& usage) override {
    return (style_.ends_with_usage ? event(envelope(OrderedJson::array(), usage_json(usage)))
                                   : "") +
           event("[DONE]");
  }

  std::string fail(const HttpError& error) override { return event(openai_error(error)); }

  std::string whole(std::vector<News> answers, const Usage& usage) override {
    OrderedJson::array_t all;
    for (const News& answer : answers) all.push_back(choice(all.size(), answer));
    return envelope(std::move(all), usage_json(usage));
  }

 private:
  struct Choice {
    LogprobWriter logprobs;
    bool has_started = false;
    size_t calls = 0;
  };

  static std::string event(const std::string& data) { return "data: " + data + "\n\n"; }

  static OrderedJson usage_json(const Usage& usage) {
    return {{"prompt_tokens", usage.prompt_tokens},
            {"completion_tokens", usage.completion_tokens},
            {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
            {"prompt_tokens_details", {{"cached_tokens", usage.reused_tokens}}},
            {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}}};
  }

  std::string envelope(OrderedJson choices, OrderedJson usage) const {
    OrderedJson whole = head_;
    // A chat's choices share their prompt.
    for (OrderedJson& each : choices) {
      if (!style_.is_chat || !each.contains("prompt_logprobs")) continue;
      whole["prompt_logprobs"] = std::move(each["prompt_logprobs"]);
      each.erase("prompt_logprobs");
    }
    whole["choices"] = std::move(choices);
    whole["usage"] = std::move(usage);
    return json_text(whole);
  }

  /// A member of "choices": whole, or for a stream.
  OrderedJson choice(size_t index, const News& news) {
    Choice& own = choices_[index];
    const Prompt& prompt = task_->prompts[index / task_->n];
    const bool echoes = style_.echo && !own.has_started;
    OrderedJson json = {{"index", index}};
    if (style_.is_chat) {
      json[task_->stream ? "delta" : "message"] = message(own, news);
    } else {
      json["text"] = (echoes && tokenizer_ ? tokenizer_->decode(prompt) : "") +
                     joined(news, Piece::Kind::Text);
    }
    const std::optional<int> alternatives = task_->options.logprobs;
    json["logprobs"] = !alternatives    ? OrderedJson()
                       : style_.is_chat ? own.logprobs.for_chat(news.tokens)
                                        : own.logprobs.for_completion(
                                              std::span(prompt).first(echoes ? prompt.size() : 0),
                                              news.prompt_logprobs, news.tokens, *alternatives);
    if (style_.prompt_alternatives && !own.has_started)
      json["prompt_logprobs"] =
          own.logprobs.for_prompt(prompt, news.prompt_logprobs, *style_.prompt_alternatives);
    json["finish_reason"] = news.ending == Ending::None     ? OrderedJson()
                            : news.ending == Ending::Stop   ? "stop"
                            : news.ending == Ending::Length ? "length"
                                                            : "tool_calls";
    if (style_.shows_ids) {
      OrderedJson& ids = json["token_ids"] = OrderedJson::array();
      for (const NextToken& token : news.tokens) ids.push_back(token.id);
    }
    own.has_started = true;
    return json;
  }

  static std::string joined(const News& news, Piece::Kind kind) {
    std::string text;
    for (const Piece& piece : news.pieces) {
      if (piece.kind == kind) text += piece.text;
    }
    return text;
  }

  OrderedJson message(Choice& own, const News& news) const {
    OrderedJson::array_t calls;
    for (const auto& [kind, text, name] : news.pieces) {
      if (kind == Piece::Kind::Call) {
        own.calls++;
        calls.push_back({{"id", fresh_id("call_")},
                         {"type", "function"},
                         {"function", {{"name", name}, {"arguments", text}}}});
      } else if (kind == Piece::Kind::Arguments) {
        calls.push_back({{"function", {{"arguments", text}}}});
      } else {
        continue;
      }
      if (task_->stream) calls.back()["index"] = own.calls - 1;
    }
    OrderedJson json;
    if (!own.has_started) json["role"] = "assistant";
    const std::string text = joined(news, Piece::Kind::Text);
    json["content"] = text.empty() && own.calls > 0 ? OrderedJson() : OrderedJson(text);
    // Clients differ on which of the two names they read.
    if (const std::string reasoning = joined(news, Piece::Kind::Reasoning); !reasoning.empty()) {
      for (const char* name : {"reasoning_content", "reasoning"}) json[name] = reasoning;
    }
    if (!calls.empty()) json["tool_calls"] = std::move(calls);
    return json;
  }

  const std::optional<Tokenizer>& tokenizer_;
  std::shared_ptr<const Task> task_;
  CompletionStyle style_;
  std::vector<Choice> choices_;
  OrderedJson head_;
};

}  // namespace

std::shared_ptr<Reply> completion_reply(const ServedModel& served, std::shared_ptr<const Task> task,
                                        const CompletionStyle& style) {
  return std::make_shared<CompletionReply>(served, std::move(task), style);
}

}  // namespace snell::serve
