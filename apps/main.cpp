// The command line: its grammar, and the exit status.
#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>
#include <regex>

#include "cluster.hpp"
#include "embed.hpp"

namespace snell::cli {
namespace {

constexpr int exit_failure = 1;
constexpr int exit_usage = 2;

struct Arguments {
  ModelArguments model;
  RunArguments run;
  BenchArguments bench;
  EmbedArguments embed;
  CompileArguments compile;
  PerplexityArguments perplexity;
  ExplainArguments explain;
  ServeArguments serve;
  DeployArguments deploy;
  bool json = false;
  std::string file;
  double days = 30;
};

/// Unlike CLI::Range, it refuses NaN and a number that overflows, and says what it wants in words.
template <class T>
CLI::Validator between(T least, T most, const std::string& wanted) {
  const auto check = [=](const std::string& text) {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const bool parsed = error == std::errc() && end == text.data() + text.size();
    return parsed && value >= least && value <= most ? "" : "'" + text + "' is not " + wanted;
  };
  return {check, ""};
}

CLI::Validator count_from(int least, int most = INT32_MAX) {
  return between(least, most,
                 "a whole number from " + std::to_string(least) + " to " + std::to_string(most));
}

CLI::Validator not_negative() { return between(0.0, 1e9, "a number from 0 to 1e9"); }

template <class T>
void add_choice(CLI::App& command, const std::string& name, T& target,
                const std::map<std::string, T>& choices, const std::string& help) {
  const auto choose = [&target, choices](const std::string& word) { target = choices.at(word); };
  command.add_option_function<std::string>(name, choose, help)
      ->transform(CLI::IsMember(choices, CLI::ignore_case));
}

void add_json(CLI::App& command, Arguments& arguments) {
  command.add_flag("--json", arguments.json, "Print the result as JSON");
}

void add_model_name(CLI::App& command, Arguments& arguments) {
  command.add_option("MODEL", arguments.model.name, "A Hugging Face id, a folder or a GGUF file")
      ->required();
}

void add_steering(CLI::App& command, Steering& steering) {
  command
      .add_option_function<std::string>(
          "--rule-off", [&](const std::string& name) { steering.rules_off.insert(name); },
          "Compile without this rewrite rule; may be repeated")
      ->type_name("RULE")
      ->trigger_on_parse();
  command.add_flag("--store-all", steering.stores_all, "Start from the plan that fuses nothing");
  command.add_flag("--keep-plan", steering.keeps_plan, "Search only the kernels of the first plan");
  command.add_flag(
      "--chain,!--no-chain", steering.chains,
      "On Hopper, run the steps as one persistent kernel (default: if a search finds it faster)");
  const auto pin = [&](const std::string& text) {
    steering.pins[text.substr(0, text.find('='))] = text.substr(text.find('=') + 1);
  };
  command
      .add_option_function<std::string>("--pin", pin,
                                        "Fix a schedule, as `explain` shows it; may be repeated")
      ->type_name("KERNEL=SCHEDULE")
      ->trigger_on_parse()
      ->check([](const std::string& text) {
        const bool named = text.find('=') == 16 && text.find_first_not_of("0123456789abcdef") == 16;
        return named ? "" : "'" + text + "' does not start with a kernel's name and '='";
      });
}

CLI::App& add_model_command(CLI::App& app, const std::string& name, const std::string& help,
                            Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, help);
  auto& [model, device, threads, options, sampling, search_seconds, memory] = arguments.model;
  add_model_name(command, arguments);
  command.add_option("--device", device, "auto (the default), cpu, cuda[:N] or vulkan[:N]")
      ->check([](const std::string& text) {
        const bool known =
            std::regex_match(text, std::regex("auto|cpu|(cuda|vulkan)(:[0-9]{1,4})?"));
        return known ? "" : "'" + text + "' is not auto, cpu, cuda[:N] or vulkan[:N]";
      });
  command.add_option("--threads", threads, "CPU threads (default: one for each core)")
      ->check(count_from(1, 1024));
  add_choice(command, "--dtype", options.dtype,
             {{"f32", DType::F32}, {"f16", DType::F16}, {"bf16", DType::BF16}},
             "Of the weights and the KV cache (default: the checkpoint's)");
  add_choice(command, "--quantize", options.quantize, quantization_names(),
             "Quantise the weights while loading");
  command
      .add_option_function<std::string>(
          "--activations",
          [&own = arguments.model.options](const std::string& type) {
            (type == "fp8" ? own.fp8_activations : own.int8_activations) = true;
          },
          "Round what multiplies quantised weights to 8 bits")
      ->transform(CLI::IsMember({"int8", "fp8"}, CLI::ignore_case));
  command.add_flag("--random-weights", options.random_weights,
                   "Make the weights up; needs only the model's settings");
  command
      .add_option("--context", options.context,
                  "Tokens in the KV cache (default: the model's, at most 8192, reduced to fit)")
      ->check(count_from(1));
  command.add_option("--search", search_seconds, "Seconds to search for faster kernels")
      ->check(not_negative());
  command.add_flag("!--no-libraries", options.libraries, "Keep vendors' kernels out of the search");
  command
      .add_option("--memory", memory,
                  "Bytes that each rank may use (default: its share of the free)")
      ->check(between(1.0, 1e18, "a number of bytes, such as 8e9"));
  // The variable also reaches compiled files, and the server's worker processes.
  command.add_flag_callback(
      "--check", [] { setenv("SNELL_CHECK", "1", 1); },
      "Compare every kernel with its terms on each run's data; slow");
  add_steering(command, options.steering);
  add_json(command, arguments);
  return command;
}

void add_cache_dtype(CLI::App& command, Arguments& arguments) {
  add_choice(command, "--cache-dtype", arguments.model.options.fp8_cache, {{"fp8", true}},
             "Keep keys and values in 8 bits (default: as --dtype)");
}

void add_speculation(CLI::App& command, Arguments& arguments) {
  ModelOptions& options = arguments.model.options;
  command.add_flag("!--no-speculation", options.speculation, "Guess no tokens ahead");
  command
      .add_option_function<std::string>(
          "--draft", [&](const std::string& name) { options.draft = name; },
          "A smaller model with the same tokenizer, which guesses tokens ahead")
      ->type_name("MODEL")
      ->excludes("--no-speculation");
}

void add_batch_options(CLI::App& command, BatchOptions& batch) {
  command
      .add_option("--max-batch", batch.max_batch,
                  "Sequences in a step (default: 64 on a GPU, 16 on a CPU)")
      ->check(count_from(1, 1024));
  command
      .add_option("--cache-tokens", batch.cache_tokens,
                  "In the KV cache (default: a context for each sequence, reduced to fit)")
      ->check(count_from(1));
}

CLI::App& add_generating_command(CLI::App& app, const std::string& name, const std::string& help,
                                 Arguments& arguments) {
  CLI::App& command = add_model_command(app, name, help, arguments);
  add_cache_dtype(command, arguments);
  SamplingOptions& sampling = arguments.model.sampling;
  command.add_option("--temperature", sampling.temperature, "0 takes the likeliest token")
      ->check(not_negative());
  command.add_option("--top-k", sampling.top_k, "Sample from this many tokens; 0 for all")
      ->check(count_from(0));
  command.add_option("--top-p", sampling.top_p, "Sample from this share of the probability")
      ->check(between(0.0, 1.0, "a number from 0 to 1"));
  command
      .add_option("--min-p", sampling.min_p,
                  "Sample from the tokens that are at least this many times as likely as the best")
      ->check(between(0.0, 1.0, "a number from 0 to 1"));
  command
      .add_option("--repetition-penalty", sampling.repetition_penalty,
                  "Above 1, makes the tokens that are in the text already less likely")
      ->check(between(1e-9, 1e9, "a number from 1e-9 to 1e9"));
  return command;
}

void add_chat_template(CLI::App& command, Arguments& arguments) {
  command
      .add_option_function<std::string>(
          "--chat-template",
          [&](const std::string& file) { arguments.model.options.chat_template = file; },
          "A Jinja template to use in place of the model's")
      ->type_name("FILE");
}

void add_run(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_generating_command(app, "run", "Answer a prompt, or chat", arguments);
  add_chat_template(command, arguments);
  add_speculation(command, arguments);
  auto& [prompt, system, raw, generation, format] = arguments.run;
  // Bound directly, an empty text would count as no text.
  const auto text_for = [](std::optional<std::string>& target) {
    return [&target](const std::string& text) { target = text; };
  };
  command.add_option_function<std::string>("--prompt", text_for(prompt),
                                           "Piped stdin follows it. With neither: a chat");
  command.add_option_function<std::string>("--system", text_for(system), "The system message");
  command.add_flag("--raw", raw, "Continue the text, with no chat template")->excludes("--system");
  command
      .add_option("--max-tokens", generation.max_tokens,
                  "Default: the model's limit, else until the context is full")
      ->check(count_from(0));
  command.add_option("--seed", generation.seed, "Makes sampling repeatable")
      ->check(between<uint64_t>(0, UINT64_MAX, "a whole number from 0 to 2^64 - 1"));
  command
      .add_option_function<std::string>(
          "--stop", [&](const std::string& text) { arguments.run.generation.stop.push_back(text); },
          "End the answer before this text; may be repeated")
      ->trigger_on_parse()
      ->check([](const std::string& text) { return text.empty() ? "the text is empty" : ""; });
  CLI::App& formats = *command.add_option_group("What the answer must be")->require_option(0, 1);
  formats.add_flag("--json-object", format.json_object, "Any JSON object");
  formats
      .add_option_function<std::string>("--json-schema", text_for(format.json_schema),
                                        "JSON of this schema")
      ->type_name("FILE|TEXT");
  formats.add_option_function<std::string>("--regex", text_for(format.regex),
                                           "A whole match of this regular expression");
  formats.add_option("--grammar", format.grammar_file, "A text of this GBNF grammar")
      ->type_name("FILE");
  command.callback([&] { run(arguments.model, arguments.run, arguments.json); });
}

void add_embed(CLI::App& app, Arguments& arguments) {
  CLI::App& command =
      add_model_command(app, "embed", "Print the vectors of texts, or rank them", arguments);
  command.get_option("MODEL")->description(
      "An embedder or a reranker: a Hugging Face id or a folder");
  command.get_option("--dtype")->description("Of the weights (default: the checkpoint's)");
  command.get_option("--context")
      ->description("Tokens that a text is cut to (default: the model's)");
  command.remove_option(command.get_option("--memory"));
  auto& [texts, file, query, prompt, prompt_name, dimensions, truncates] = arguments.embed;
  // Bound directly, an empty text would count as no text.
  const auto add_text = [&](const char* name, std::optional<std::string>& target,
                            const char* help) {
    return command.add_option_function<std::string>(
        name, [&target](const std::string& text) { target = text; }, help);
  };
  // CLI11 would cut a text in brackets at its commas, unless it is one of a fixed number of values.
  command.add_option("TEXT", texts, "Default: each line of stdin")
      ->expected(CLI::detail::expected_max_vector_size, CLI::detail::expected_max_vector_size)
      ->take_all()
      ->allow_extra_args(false);
  command.add_option("--file", file, "A file with a text on each line")->excludes("TEXT");
  add_text("--query", query, "With a reranker: rank the texts as answers to this");
  add_text("--prompt", prompt, "Goes before each text, or the query (default: the model's)");
  add_text("--prompt-name", prompt_name, "One of the model's prompts, such as query")
      ->excludes("--prompt");
  command.add_option("--dimensions", dimensions, "Keep only so many elements of each vector")
      ->check(count_from(1))
      ->excludes("--query");
  command.add_flag("!--no-truncate", truncates, "Refuse a text that is too long for the model");
  command.callback([&] { embed_texts(arguments.model, arguments.embed); });
}

/// For the commands that show no tokens.
ModelArguments for_timing(ModelArguments model) {
  model.options.ignore_unsupported_settings = true;
  return model;
}

void add_tune(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_generating_command(
      app, "tune", "Search for faster kernels (120 s by default), for later runs too", arguments);
  add_batch_options(command, arguments.serve.batch);
  add_speculation(command, arguments);
  command.callback([&] {
    if (command.count("--search") == 0) arguments.model.search_seconds = 120;
    tune(for_timing(arguments.model), arguments.serve.batch, arguments.json);
  });
}

void add_bench(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_generating_command(
      app, "bench", "Measure prefill and decode, beside the machine's limit", arguments);
  auto& [prompt_tokens, decode_tokens, repeats, batch] = arguments.bench;
  command.add_option("--prompt-tokens", prompt_tokens, "Tokens to prefill (default: 256)")
      ->check(count_from(1));
  command.add_option("--max-tokens", decode_tokens, "Tokens to decode (default: 128)")
      ->check(count_from(1));
  command.add_option("--repeats", repeats, "Runs to take the median of (default: 3)")
      ->check(count_from(1));
  command.add_option("--batch", batch, "Decode this many sequences at once, as `serve` does")
      ->check(count_from(1, 1024));
  command.callback([&] {
    arguments.model.options.speculation = false;  // It would time how well a text can be guessed.
    bench(for_timing(arguments.model), arguments.bench, arguments.json);
  });
}

void add_perplexity(CLI::App& app, Arguments& arguments) {
  CLI::App& command =
      add_model_command(app, "perplexity", "Score a text as llama.cpp does", arguments);
  // The second half of a shorter chunk has fewer than the two scores that an uncertainty needs.
  command.get_option("--context")
      ->description("Tokens in a chunk (default: 512)")
      ->check(count_from(5));
  add_cache_dtype(command, arguments);
  command.add_option("--file", arguments.perplexity.file, "The text")->required();
  command
      .add_option("--chunks", arguments.perplexity.chunks, "Score only this many (default: all)")
      ->check(count_from(1));
  command.callback([&] {
    if (!arguments.model.options.context) arguments.model.options.context = 512;
    arguments.model.options.speculation = false;
    perplexity(arguments.model, arguments.perplexity, arguments.json);
  });
}

void add_compile(CLI::App& app, Arguments& arguments) {
  CLI::App& command =
      add_model_command(app, "compile", "Write one file that runs with no compiler", arguments);
  command.get_option("MODEL")->description(
      "A Hugging Face id, a folder, a GGUF file or a graph file");
  command.add_option("-o,--output", arguments.compile.output, "The compiled file")->required();
  command
      .add_option("--target", arguments.compile.target,
                  "Another machine's instruction set, such as avx2 or sm_90")
      ->excludes("--device");
  command.callback([&] { compile_to_file(arguments.model, arguments.compile, arguments.json); });
}

void add_explain(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_generating_command(
      app, "explain", "Show each kernel's rules, schedule and time", arguments);
  command.get_option("MODEL")->description(
      "A Hugging Face id, a folder, a GGUF file, a graph file or a compiled file");
  command.add_flag("--measure", arguments.explain.measure, "Time every kernel, with no search");
  command.add_flag("--source", arguments.explain.source, "Show the generated code too");
  command.add_flag("--metal", arguments.explain.metal, "Show Vulkan's kernels as Metal source");
  command
      .add_option_function<std::string>(
          "--html", [&](const std::string& file) { arguments.explain.html = file; },
          "Write a page with the kernels' graph, roofline and code")
      ->type_name("FILE");
  command
      .add_option_function<std::string>(
          "--cluster", [&](const std::string& file) { arguments.explain.cluster = file; },
          "Only plan the split, for the devices that this JSON file describes")
      ->type_name("FILE")
      ->excludes("--device", "--html", "--measure", "--memory", "--search");
  command
      .add_flag("--summary", arguments.explain.summary, "Show only the slowest kernels, in a table")
      ->excludes("--cluster", "--html", "--json", "--metal", "--source");
  command.callback([&] {
    arguments.model.options.speculation = false;  // Its programs are not shown.
    explain(for_timing(arguments.model), arguments.explain, arguments.json);
  });
}

void add_store_options(CLI::App& command, serve::StoreOptions& store) {
  command
      .add_option("--store", store.folder, "Serve uploaded graphs, and keep them in this folder")
      ->type_name("DIR");
  const auto add = [&](const char* name, auto& value, const char* help,
                       const CLI::Validator& check) {
    command.add_option(name, value, help)->check(check)->capture_default_str()->needs("--store");
  };
  const CLI::Validator count = count_from(1),
                       time = between(0.001, 1e9, "a number from 0.001 to 1e9");
  add("--idle-seconds", store.idle_seconds, "A graph is unloaded after so long", time);
  add("--max-loaded", store.max_loaded, "Graphs that are loaded at once", count);
  add("--max-upload", store.max_upload, "MiB in a graph file", count);
  add("--max-store", store.max_store, "MiB in all the graph files", count);
  add("--max-tensors", store.max_tensors, "MiB in an inference's body, and in its outputs", count);
  add("--max-memory", store.max_memory, "MiB for each process that works on a graph", count);
  add("--max-compile-seconds", store.max_compile_seconds, "To compile or load a graph", time);
  add("--max-run-seconds", store.max_run_seconds, "To run a graph", time);
}

void add_deploy(CLI::App& app, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand("deploy", "Upload a graph to `snell serve --store`");
  auto& [graph, url, name, batch, api_key] = arguments.deploy;
  command.add_option("GRAPH", graph, "A graph file")->required();
  command.add_option("--url", url, "The server, such as http://127.0.0.1:8000")->required();
  command.add_option("--name", name,
                     "What clients call it (default: the file's, less its extension)");
  command.add_option("--batch", batch, "The symbol along which requests may be joined")
      ->type_name("SYMBOL");
  command.add_option("--api-key", api_key, "The server's key")->envname("SNELL_API_KEY");
  add_json(command, arguments);
  command.callback([&] { deploy(arguments.deploy, arguments.json); });
}

void add_serve(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_generating_command(app, "serve", "Answer requests over HTTP", arguments);
  command.remove_option(command.get_option("MODEL"));
  command.add_option(
      "MODEL", arguments.serve.models,
      "Language models, embedders and rerankers: Hugging Face ids, folders or GGUF files");
  add_chat_template(command, arguments);
  add_speculation(command, arguments);
  serve::HttpOptions& http = arguments.serve.http;
  command.add_option("--host", http.host, "Default: 127.0.0.1; any but loopback needs a key");
  command.add_option("--port", http.port, "Default: 8000; 0 takes a free one")
      ->check(count_from(0, 65535));
  command.add_option("--api-key", http.api_keys, "A key that clients must give; may be repeated")
      ->envname("SNELL_API_KEY")
      ->delimiter(',')
      ->allow_extra_args(false);
  command
      .add_option("--max-requests", http.max_requests,
                  "Running or waiting; one more is answered 429 (default: 256)")
      ->check(count_from(1, 16384));
  command
      .add_option("--allow-origin", http.allowed_origins,
                  "A web page that may call, such as https://example.com, or *; may be repeated")
      ->type_name("ORIGIN")
      ->allow_extra_args(false)
      ->check([](const std::string& text) {
        const bool is_origin =
            std::regex_match(text, std::regex(R"(\*|[a-z][a-z+.-]*://[^/A-Z*\s]+)"));
        return is_origin
                   ? ""
                   : "'" + text +
                         "' is not an origin: a scheme and a host in lower case, with no path";
      });
  command
      .add_option("--log", arguments.serve.log,
                  "Append a line for each request to this file; - is stderr")
      ->type_name("FILE");
  command
      .add_option("--name", arguments.serve.names,
                  "What clients call a MODEL (default: MODEL); one for each, in their order")
      ->allow_extra_args(false);
  add_batch_options(command, arguments.serve.batch);
  command.get_option("--context")
      ->description("Tokens in a sequence (default: the model's, at most 8192)");
  for (const char* name :
       {"--dtype", "--quantize", "--activations", "--random-weights", "--context", "--rule-off",
        "--pin", "--store-all", "--chain", "--temperature", "--top-k", "--top-p", "--name",
        "--chat-template", "--max-batch", "--cache-tokens", "--cache-dtype", "--draft",
        "--no-speculation"})
    command.get_option(name)->needs("MODEL");
  add_store_options(command, arguments.serve.store);
  command.callback([&] {
    if (command.count("--search") > 0)
      arguments.serve.store.search_seconds = arguments.model.search_seconds;
    run_server(arguments.model, arguments.serve, arguments.json);
  });
  app.add_subcommand(serve::store_worker_command)->group("")->callback(serve::work_for_store);
}

void add_tokenize(CLI::App& app, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand("tokenize", "Print the ids of stdin as a JSON array");
  add_model_name(command, arguments);
  add_json(command, arguments);
  command.callback([&] { tokenize(arguments.model.name); });
}

void add_devices(CLI::App& app, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand("devices", "List the devices, and what is missing");
  add_json(command, arguments);
  command.callback([&] { devices(arguments.json); });
}

void add_cache(CLI::App& app, Arguments& arguments) {
  CLI::App& cache = *app.add_subcommand("cache", "List, export, import or prune search results");
  cache.require_subcommand(0, 1);
  add_json(cache, arguments);
  cache.callback([&] {
    if (cache.get_subcommands().empty()) cache_list(arguments.json);
  });
  const auto add = [&](const char* name, const char* help, std::function<void()> action) {
    CLI::App* command = cache.add_subcommand(name, help)->callback(std::move(action));
    add_json(*command, arguments);
    return command;
  };
  add("list", "Show the winner for each kernel (the default)", [&] { cache_list(arguments.json); });
  add("export", "Write the results to a new file",
      [&] { cache_export(arguments.file, arguments.json); })
      ->add_option("FILE", arguments.file)
      ->required();
  add("import", "Add the results in an exported file",
      [&] { cache_import(arguments.file, arguments.json); })
      ->add_option("FILE", arguments.file)
      ->required();
  add("prune", "Remove old results and compiled kernels",
      [&] { cache_prune(arguments.days, arguments.json); })
      ->add_option("--days", arguments.days, "Keep what is newer (default: 30); 0 removes all")
      ->check(not_negative());
}

int report(std::string_view message, int status) {
  std::cerr << "snell: " + std::string(message) + '\n';  // At once: other ranks write too.
  if (status == exit_usage) std::cerr << "Run with --help for the usage.\n";
  return status;
}

}  // namespace
}  // namespace snell::cli

int main(int argc, char** argv) {
  using namespace snell::cli;
  CLI::App app("Runs language models on kernels that are derived and searched for this machine.",
               "snell");
  app.set_version_flag("--version", "snell " SNELL_VERSION);
  app.require_subcommand(0, 1);
  Arguments arguments;
  for (const auto add :
       {add_run, add_embed, add_tune, add_bench, add_perplexity, add_compile, add_explain,
        add_serve, add_deploy, add_tokenize, add_devices, add_cache}) {
    add(app, arguments);
  }
  try {
    join_ranks();
    app.parse(argc, argv);
    if (!app.get_subcommands().empty()) return 0;
    std::cerr << app.help();
    return exit_usage;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return report(error.what(), exit_usage);
  } catch (const UsageError& error) {
    return report(error.what(), exit_usage);
  } catch (const snell::InternalError& error) {
    return report(std::string("a fault in Snell itself: ") + error.what(), exit_failure);
  } catch (const std::exception& error) {
    return report(error.what(), exit_failure);
  }
}
