#include "serve/api/task.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "serve/chat/rules.hpp"
#include "serve/http/json_text.hpp"

namespace snell::serve {
namespace {

constexpr size_t max_stops = 16;
constexpr size_t max_stop_bytes = 256;

std::vector<std::string> read_stops(Parameters& body, const std::string& parameter) {
  const OrderedJson* given = body.find(parameter);
  if (!given) return {};
  std::vector<std::string> stops;
  for (const OrderedJson& stop : given->is_array() ? *given : OrderedJson::array({*given})) {
    if (stop.is_string()) stops.push_back(stop.get<std::string>());
    if (stop.is_string() && stops.size() <= max_stops && stops.back().size() <= max_stop_bytes) {
      continue;
    }
    throw body.error(parameter, fmt::format("must be at most {} strings of at most {} bytes",
                                            max_stops, max_stop_bytes));
  }
  return stops;
}

std::map<int32_t, double> read_biases(Parameters& body, int64_t vocabulary) {
  std::optional<Parameters> table = body.object_if_given("logit_bias");
  if (!table) return {};
  std::map<int32_t, double> biases;
  for (const auto& [key, value] : body.required("logit_bias").items()) {
    int32_t id = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end || id < 0 || id >= vocabulary) {
      throw table->error(key, fmt::format("is not a token id from 0 to {}", vocabulary - 1));
    }
    biases[id] = table->number(key, -100, 100).value_or(0);
  }
  return biases;
}

SequenceOptions read_options(Parameters& body, const ServedModel& served) {
  SequenceOptions options{.sampling = served.defaults};
  if (const auto given = body.number("temperature", 0, 2)) options.sampling.temperature = given;
  if (const auto given = body.number("top_p", 0, 1)) options.sampling.top_p = given;
  if (const auto given = body.integer("top_k", -1, INT32_MAX)) {
    options.sampling.top_k = std::max<int64_t>(*given, 0);
  }
  if (const auto given = body.number("min_p", 0, 1)) options.sampling.min_p = given;
  for (const char* name : {"repeat_penalty", "repetition_penalty"}) {
    if (const auto given = body.number(name, 1e-9, 1e9))
      options.sampling.repetition_penalty = given;
  }
  options.seed = body.integer("seed", INT64_MIN, INT64_MAX);
  if (options.seed == UINT64_MAX) options.seed.reset();  // -1, as in vLLM and llama.cpp.
  options.ignore_eos = body.flag("ignore_eos").value_or(false);
  options.presence_penalty = body.number("presence_penalty", -2, 2);
  options.frequency_penalty = body.number("frequency_penalty", -2, 2);
  options.logit_bias = read_biases(body, served.model.vocabulary_size());
  options.min_tokens = body.integer("min_tokens", 0, INT32_MAX).value_or(0);
  if (body.find("stop_token_ids"))
    options.stop_token_ids = read_ids(body, "stop_token_ids", served.model.vocabulary_size());
  return options;
}

/// Gives the task the constraint that `make` makes of the member `parameter`, if that is given.
void constrain(Parameters& from, const std::string& parameter, Task& task,
               const std::function<Constraint()>& make) try {
  if (!from.find(parameter)) return;
  if (task.options.constraint) throw from.error(parameter, "is a second constraint on the answer");
  task.options.constraint = make();
} catch (const HttpError&) {
  throw;
} catch (const Error& error) {
  throw from.error(parameter, fmt::format("cannot be enforced: {}", error.what()));
}

/// A schema may come as a string too.
void read_schema(Parameters& from, const std::string& parameter, Task& task) {
  constrain(from, parameter, task, [&] {
    return from.required(parameter).is_string()
               ? Constraint::json_schema(from.required_text(parameter))
               : Constraint::json_schema(from.written(parameter));
  });
}

void read_grammar(Parameters& from, Task& task) {
  constrain(from, "grammar", task,
            [&] { return Constraint::grammar(from.required_text("grammar")); });
}

void read_structured_outputs(Parameters from, Task& task) {
  read_schema(from, "json", task);
  read_grammar(from, task);
  constrain(from, "regex", task, [&] { return Constraint::regex(from.required_text("regex")); });
  if (from.flag("json_object") == true)
    constrain(from, "json_object", task, Constraint::json_object);
  constrain(from, "choice", task, [&] {
    const OrderedJson& given = from.required("choice");
    std::vector<Constraint> words;
    for (const OrderedJson& word : given) {
      if (!given.is_array() || !word.is_string())
        throw from.error("choice", "must be a list of strings");
      words.push_back(Constraint::literal(word.get<std::string>()));
    }
    return Constraint::choice(std::move(words));
  });
  from.refuse_the_rest();
}

}  // namespace

std::vector<int32_t> read_ids(Parameters& from, const std::string& parameter, int64_t vocabulary) {
  const OrderedJson& ids = from.required(parameter);
  if (is_id_list(ids, vocabulary)) return ids.get<std::vector<int32_t>>();
  throw from.error(parameter,
                   fmt::format("must be a list of token ids from 0 to {}", vocabulary - 1));
}

Task read_task(Parameters& body, const ServedModel& served, const std::string& stop_parameter) {
  Task task{.options = read_options(body, served),
            .stop = read_stops(body, stop_parameter),
            .stream = body.flag("stream").value_or(false)};
  if (!task.stop.empty() && task.options.min_tokens > 0)
    throw body.error("min_tokens", "cannot hold back stop strings");
  if (!task.stop.empty()) served.tokenizer_for(body, stop_parameter);
  const std::vector<std::string>& own_stops = served.model.stop_strings();
  if (!task.options.ignore_eos)
    task.stop.insert(task.stop.end(), own_stops.begin(), own_stops.end());
  read_schema(body, "json_schema", task);
  read_grammar(body, task);
  if (const auto given = body.object_if_given("structured_outputs"))
    read_structured_outputs(*given, task);
  body.pass_over({"user", "metadata", "safety_identifier", "store", "service_tier", "priority",
                  "prediction", "cache_prompt", "cache_control", "prompt_cache_key",
                  "prompt_cache_options", "prompt_cache_retention"});
  body.only("skip_special_tokens", "true");
  return task;
}

void read_format(Parameters format, Task& task) {
  const std::string type = format.one_of("type", {"text", "json_object", "json_schema"});
  Parameters holder = format.object_if_given("json_schema").value_or(format);
  if (type == "json_schema" || (type == "json_object" && holder.find("schema"))) {
    holder.required("schema");
    read_schema(holder, "schema", task);
  } else if (type == "json_object") {
    constrain(format, "type", task, Constraint::json_object);
  }
}

Tool read_tool(Parameters& tool, const std::string& schema_parameter, std::string_view definition) {
  std::optional<Parameters> schema = tool.object_if_given(schema_parameter);
  Tool read{
      .name = tool.required_text("name"),
      .schema = std::string(schema ? schema->written() : R"({"type": "object", "properties": {}})"),
      .definition = std::string(definition),
      .is_strict = tool.flag("strict").value_or(false)};
  if (read.name.empty()) throw tool.error("name", "is empty");
  if (!definition.empty()) return read;
  read.definition = json_text({{"type", "function"},
                               {"function",
                                {{"name", read.name},
                                 {"description", tool.text("description").value_or("")},
                                 {"parameters", verbatim_json(read.schema)}}}});
  return read;
}

void choose_tools(Parameters& body, ToolUse& use, std::string_view choice,
                  const std::optional<std::string>& name) {
  std::set<std::string> names;
  for (const Tool& tool : use.tools) {
    if (!names.insert(tool.name).second)
      throw body.error("tools", fmt::format("has '{}' twice", tool.name));
  }
  use.only = name;
  use.is_required = name || choice == "required";
  if (use.is_required && (name ? !names.contains(*name) : names.empty()))
    throw body.error("tool_choice", "demands a tool that 'tools' does not have");
  if (choice == "none") use.tools.clear();
}

void read_effort(Parameters& from, const std::string& parameter, Chat& chat) {
  const std::string effort =
      from.one_of(parameter, {"none", "minimal", "low", "medium", "high", "xhigh", "max"}, "");
  if (effort.empty()) return;
  chat.wants_thinking = effort != "none";
  // The templates that have the variable know three levels.
  chat.variables["reasoning_effort"] = json_text(effort == "none" || effort == "minimal" ? "low"
                                                 : effort == "xhigh" || effort == "max"  ? "high"
                                                                                         : effort);
}

std::string read_text_parts(Parameters& from, const std::string& parameter,
                            const std::vector<std::string_view>& types) {
  const OrderedJson* given = from.find(parameter);
  if (!given || !given->is_array()) return from.text(parameter).value_or("");
  std::string text;
  const char* separator = "";
  for (Parameters& part : from.objects(parameter)) {
    part.one_of("type", types, "");
    text += std::exchange(separator, "\n") + part.required_text("text");
  }
  return text;
}

std::string read_arguments(Parameters& call, const std::string& parameter) {
  const OrderedJson* given = call.find(parameter);
  if (given && given->is_object()) return std::string(call.written(parameter));
  std::string arguments = call.text(parameter).value_or("");
  if (after_blanks(arguments).empty()) return "{}";
  try {
    parse_bounded(arguments);
  } catch (const HttpError& error) {
    throw call.error(parameter, fmt::format("cannot be read: {}", error.what()));
  }
  return arguments;
}

void set_chat(Parameters& body, const std::string& parameter, Chat chat, const ServedModel& served,
              Task& task) {
  const Tokenizer& tokenizer = served.tokenizer_for(body, parameter);
  if (!served.layout)
    throw body.error(parameter,
                     "needs a chat template, and the model has none: give --chat-template");
  if (chat.messages.empty()) throw body.error(parameter, "must have a message");
  if (std::optional<Parameters> extra = body.object_if_given("chat_template_kwargs")) {
    for (const char* name : {"messages", "tools"}) extra->only(name, "null");
    for (const auto& [name, value] : member_texts(extra->written())) chat.variables[name] = value;
  }
  const bool continues = chat.continues;
  const auto naming = [&](const std::string& name, std::string_view failure, const auto& action) {
    try {
      action();
    } catch (const Error& error) {
      throw body.error(name, fmt::format("{}: {}", failure, error.what()));
    }
  };
  ChatPrompt prompt;
  naming(parameter, "cannot be laid out",
         [&] { prompt = served.layout->lay_out(std::move(chat)); });
  naming(parameter, "cannot be encoded",
         [&] { task.prompts = {tokenizer.encode(prompt.text, /*add_special_tokens=*/false)}; });
  std::optional<Constraint>& constraint = task.options.constraint;
  naming("tools", "cannot be used",
         [&] { constraint = constraint_on_answer(prompt.syntax, constraint); });
  if (constraint && continues)
    throw body.error(parameter, "ends with a message to continue, which no constraint can go with");
  task.prompt_parameter = parameter;
  task.syntax = std::move(prompt.syntax);
}

}  // namespace snell::serve
