// The subcommands of `snell`, and what the command line tells them.
//
// Each prints its result to stdout and its progress to stderr, and throws if it fails.
#pragma once

#include <stdexcept>
#include <string>

#include "serve/http/http.hpp"
#include "serve/store/store.hpp"
#include "snell/batched_model.hpp"

namespace snell::cli {

/// A wrong call that only shows after parsing.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// What the commands that load a model share.
struct ModelArguments {
  std::string name;
  std::string device = "auto";
  int threads = 0;
  ModelOptions options;
  SamplingOptions sampling;
  double search_seconds = 0;
  std::optional<double> memory;  ///< The bytes that each rank may use.
};

struct RunArguments {
  std::optional<std::string> prompt;
  std::optional<std::string> system;
  bool raw = false;
  GenerateOptions generation;
  /// At most one of these is given.
  struct Format {
    bool json_object = false;
    std::optional<std::string> json_schema;  ///< A file, or the text.
    std::optional<std::string> regex;
    std::optional<std::string> grammar_file;
  } format;
};

struct BenchArguments {
  int64_t prompt_tokens = 256;
  int64_t decode_tokens = 128;
  int repeats = 3;
  std::optional<int64_t> batch;  ///< Measures the engine of `snell serve`.
};

struct PerplexityArguments {
  std::string file;
  int64_t chunks = INT64_MAX;  ///< At most.
};

struct ExplainArguments {
  bool measure = false;
  bool summary = false;
  bool source = false;
  bool metal = false;                  ///< The source, translated.
  std::optional<std::string> html;     ///< The file for a page.
  std::optional<std::string> cluster;  ///< The file that describes one.
};

struct ServeArguments {
  serve::StoreOptions store;
  serve::HttpOptions http;
  BatchOptions batch;
  std::vector<std::string> models;
  std::vector<std::string> names;  ///< What clients call the first of them.
  std::string log;                 ///< A file, or "-" for stderr.
};

struct DeployArguments {
  std::string graph, url, name, batch, api_key;
};

struct CompileArguments {
  std::string output;
  std::string target;  ///< Another machine's instruction set.
};

void run(const ModelArguments& model, const RunArguments& arguments, bool json);
void bench(const ModelArguments& model, const BenchArguments& arguments, bool json);
void perplexity(const ModelArguments& model, const PerplexityArguments& arguments, bool json);
void tune(const ModelArguments& model, const BatchOptions& batch, bool json);
void compile_to_file(const ModelArguments& model, const CompileArguments& arguments, bool json);
void explain(const ModelArguments& model, const ExplainArguments& arguments, bool json);
void run_server(const ModelArguments& model, const ServeArguments& arguments, bool json);

void deploy(const DeployArguments& arguments, bool json);
void tokenize(const std::string& model);
void devices(bool json);
void cache_list(bool json);
void cache_export(const std::string& file, bool json);
void cache_import(const std::string& file, bool json);
void cache_prune(double days, bool json);

}  // namespace snell::cli
