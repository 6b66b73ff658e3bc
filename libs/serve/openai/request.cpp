#include "serve/openai/request.hpp"

#include <fmt/core.h>

#include <charconv>

#include "serve/openai/json_text.hpp"
#include "serve/openai/messages.hpp"

namespace snell::serve {
namespace {

using Prompts = std::vector<std::vector<int32_t>>;

constexpr size_t max_choices = 64;
constexpr size_t max_stops = 16;
constexpr size_t max_stop_bytes = 256;

const Tokenizer& tokenizer_for(const Parameters& body, const std::string& name,
                               const ServedModel& served) {
  if (!served.model.tokenizer())
    throw body.error(name, "needs a tokenizer, and the model has none");
  return *served.model.tokenizer();
}

/// A text, a list of ids, or a list of either.
Prompts read_prompts(Parameters& body, const ServedModel& served) {
  const auto read_one = [&](const OrderedJson& prompt) {
    if (prompt.is_string()) {
      return tokenizer_for(body, "prompt", served).encode(prompt.get<std::string>());
    }
    const auto is_id = [](const OrderedJson& id) {
      return id.is_number_unsigned() && id.get<uint64_t>() <= INT32_MAX;
    };
    if (prompt.is_array() && std::all_of(prompt.begin(), prompt.end(), is_id)) {
      return prompt.get<std::vector<int32_t>>();
    }
    throw body.error("prompt", "must be a string, a list of token ids, or a list of those");
  };
  const OrderedJson& given = body.required("prompt");
  if (!given.is_array() || given.empty() || given[0].is_number()) return {read_one(given)};
  if (given.size() > max_choices) {
    throw body.error("prompt", fmt::format("has more than {} prompts", max_choices));
  }
  Prompts prompts;
  for (const OrderedJson& prompt : given) prompts.push_back(read_one(prompt));
  return prompts;
}

Tools read_tools(Parameters& body, const ServedModel& served) {
  Tools tools;
  for (Parameters& tool : body.objects("tools")) {
    tool.only("type", R"("function")");
    Parameters function = tool.object("function");
    function.only("strict", "false");
    tools.names.insert(function.required_text("name"));
  }
  const OrderedJson* choice = body.find("tool_choice");
  if (choice && *choice != "auto" && *choice != "none") {
    throw body.error("tool_choice", R"(is supported only as "auto" or "none")");
  }
  if (tools.names.empty() || (choice && *choice == "none")) return {};
  tools.format = served.tool_format;
  if (tools.format != ToolFormat::None) return tools;
  throw body.error("tools", "needs a chat template that writes calls as Llama 3 or Qwen does");
}

/// The prompt. The template's variables are cut from `text`, the body as it was written.
std::string lay_out_chat(Parameters& body, std::string_view text, const ServedModel& served,
                         const Tools& tools, const OrderedJson& messages) {
  OrderedJson variables = {{"add_generation_prompt", true}};
  if (body.find("chat_template_kwargs")) {
    Parameters extra = body.object("chat_template_kwargs");
    for (const char* name : {"messages", "tools"}) extra.only(name, "null");
    for (const auto& [name, value] : member_texts(member_text(text, "chat_template_kwargs")))
      variables[name] = verbatim_json(value);
  }
  variables["messages"] = messages;
  if (!tools.names.empty()) variables["tools"] = verbatim_json(member_text(text, "tools"));
  try {
    return served.chat_template->render_json(json_text(variables));
  } catch (const Error& error) {
    throw body.error("messages", fmt::format("cannot be laid out: {}", error.what()));
  }
}

/// What the template puts after the last message's text, which a mark at its end shows.
std::string generation_prompt(Parameters& body, std::string_view text, const ServedModel& served,
                              const Tools& tools, OrderedJson messages) {
  const std::string mark = "SnellEndOfMessage";
  messages.back()["content"].get_ref<std::string&>() += mark;
  const std::string prompt = lay_out_chat(body, text, served, tools, messages);
  return prompt.substr(std::min(prompt.rfind(mark), prompt.size()));
}

/// Returns the prompt, and fills in what `request` says of tools and thinking.
std::vector<int32_t> read_chat(Parameters& body, std::string_view text, const ServedModel& served,
                               CompletionRequest& request) {
  request.tools = read_tools(body, served);
  request.parallel_tool_calls = body.flag("parallel_tool_calls").value_or(true);
  const Tokenizer& tokenizer = tokenizer_for(body, "messages", served);
  if (!served.chat_template) {
    throw body.error("messages", "needs a chat template, and the model has none");
  }
  const OrderedJson messages = read_messages(body, text, served.one_call_a_turn);
  const std::string prompt = lay_out_chat(body, text, served, request.tools, messages);
  if (request.tools.format != ToolFormat::None) {
    request.thinking =
        thinking_after(generation_prompt(body, text, served, request.tools, messages));
  }
  try {
    return tokenizer.encode(prompt, /*add_special_tokens=*/false);
  } catch (const Error& error) {
    throw body.error("messages", fmt::format("cannot be encoded: {}", error.what()));
  }
}

std::vector<std::string> read_stops(Parameters& body) {
  const OrderedJson* given = body.find("stop");
  if (!given) return {};
  std::vector<std::string> stops;
  for (const OrderedJson& stop : given->is_array() ? *given : OrderedJson::array({*given})) {
    if (stop.is_string()) stops.push_back(stop.get<std::string>());
    if (stop.is_string() && stops.size() <= max_stops && stops.back().size() <= max_stop_bytes) {
      continue;
    }
    throw body.error("stop", fmt::format("must be at most {} strings of at most {} bytes",
                                         max_stops, max_stop_bytes));
  }
  return stops;
}

std::map<int32_t, double> read_biases(Parameters& body, int64_t vocabulary) {
  if (!body.find("logit_bias")) return {};
  Parameters table = body.object("logit_bias");
  std::map<int32_t, double> biases;
  for (const auto& [key, value] : body.required("logit_bias").items()) {
    int32_t id = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end || id < 0 || id >= vocabulary) {
      throw table.error(key, fmt::format("is not a token id from 0 to {}", vocabulary - 1));
    }
    biases[id] = table.number(key, -100, 100).value_or(0);
  }
  return biases;
}

SequenceOptions read_options(Parameters& body, bool is_chat, const ServedModel& served) {
  constexpr int most = SequenceOptions::max_alternatives;
  SequenceOptions options{.max_tokens = body.integer("max_tokens", 1, INT64_MAX),
                          .sampling = served.defaults};
  if (const auto given = body.number("temperature", 0, 2)) options.sampling.temperature = given;
  if (const auto given = body.number("top_p", 0, 1)) options.sampling.top_p = given;
  if (const auto given = body.integer("top_k", -1, INT32_MAX)) {
    options.sampling.top_k = std::max<int64_t>(*given, 0);
  }
  if (const auto given = body.number("min_p", 0, 1)) options.sampling.min_p = given;
  if (const auto given = body.number("repetition_penalty", 1e-9, 1e9)) {
    options.sampling.repetition_penalty = given;
  }
  options.seed = body.integer("seed", INT64_MIN, INT64_MAX);
  options.ignore_eos = body.flag("ignore_eos").value_or(false);
  options.presence_penalty = body.number("presence_penalty", -2, 2);
  options.frequency_penalty = body.number("frequency_penalty", -2, 2);
  options.logit_bias = read_biases(body, served.model.vocabulary_size());
  if (!is_chat) {
    options.max_tokens = options.max_tokens.value_or(16);
    options.logprobs = body.integer("logprobs", 0, most);
    return options;
  }
  if (const auto given = body.integer("max_completion_tokens", 1, INT64_MAX)) {
    options.max_tokens = given;
  }
  const int64_t alternatives = body.integer("top_logprobs", 0, most).value_or(0);
  if (body.flag("logprobs").value_or(false)) options.logprobs = alternatives;
  if (!options.logprobs && alternatives > 0) throw body.error("top_logprobs", "needs 'logprobs'");
  return options;
}

/// What changes nothing in the answer, or not at this value.
void pass_over_neutral(Parameters& body) {
  for (const char* name : {"user", "metadata", "safety_identifier", "prompt_cache_key"}) {
    body.find(name);
  }
  for (const auto& [name, neutral] : {std::pair{"response_format", R"({"type": "text"})"},
                                      {"modalities", R"(["text"])"},
                                      {"service_tier", R"("auto")"},
                                      {"store", "false"},
                                      {"best_of", "1"},
                                      {"suffix", R"("")"}}) {
    body.only(name, neutral);
  }
}

}  // namespace

void ServedModel::require_name(const std::string& wanted) const {
  if (wanted == name) return;
  throw HttpError(404, fmt::format("there is no model '{}': this server has '{}'", wanted, name),
                  "model", "model_not_found");
}

CompletionRequest read_completion_request(std::string_view text, bool is_chat,
                                          const ServedModel& served) {
  const OrderedJson json = parse_bounded(text);
  Parameters body(json, "");
  served.require_name(body.text("model").value_or(served.name));
  SequenceOptions options = read_options(body, is_chat, served);
  CompletionRequest request{.is_chat = is_chat,
                            .n = static_cast<size_t>(body.integer("n", 1, max_choices).value_or(1)),
                            .stop = read_stops(body),
                            .echo = !is_chat && body.flag("echo").value_or(false),
                            .stream = body.flag("stream").value_or(false),
                            .return_token_ids = body.flag("return_token_ids").value_or(false)};
  if (body.find("stream_options")) {
    Parameters streaming = body.object("stream_options");
    request.include_usage = streaming.flag("include_usage").value_or(false);
    streaming.only("include_obfuscation", "false");
    streaming.refuse_the_rest();
  }
  if (request.echo && options.logprobs)
    throw body.error("echo", "is not supported with 'logprobs'");
  if (!request.stop.empty()) tokenizer_for(body, "stop", served);
  const std::vector<std::string>& own_stops = served.model.stop_strings();
  if (!options.ignore_eos)
    request.stop.insert(request.stop.end(), own_stops.begin(), own_stops.end());
  const Prompts prompts =
      is_chat ? Prompts{read_chat(body, text, served, request)} : read_prompts(body, served);
  pass_over_neutral(body);
  body.refuse_the_rest();

  if (prompts.size() * request.n > max_choices) {
    throw body.error("n", fmt::format("makes more than {} choices in all", max_choices));
  }
  for (const std::vector<int32_t>& prompt : prompts) {
    try {
      served.model.check(prompt, options);
    } catch (const Error& error) {
      const bool is_too_long = std::ssize(prompt) > served.model.context();
      throw HttpError(400, error.what(), is_chat ? "messages" : "prompt",
                      is_too_long ? "context_length_exceeded" : "");
    }
    for (size_t i = 0; i < request.n; i++) {
      request.orders.push_back({prompt, options});
      if (options.seed) request.orders.back().options.seed = *options.seed + i;
    }
  }
  return request;
}

}  // namespace snell::serve
