// `snell serve`: the protocols on one HTTP server, until a signal ends it.
#include <fmt/core.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <set>
#include <thread>

#include "cluster.hpp"
#include "embed.hpp"
#include "json.hpp"
#include "model.hpp"
#include "serve/api/routes.hpp"

namespace snell::cli {
namespace {

// A signal handler can reach nothing but a global.
std::atomic<serve::HttpServer*> running_server = nullptr;

/// While it lives, SIGINT and SIGTERM stop the server.
struct StopOnSignal {
  explicit StopOnSignal(serve::HttpServer& server) {
    running_server = &server;
    for (const int signal : {SIGINT, SIGTERM}) {
      std::signal(signal, [](int) { running_server.load()->stop(); });
    }
  }
  ~StopOnSignal() {
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_DFL);
  }
};

/// The usual soft limit of 1,024 is less than a long queue's connections need.
void allow_many_files() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 1 << 16));
  setrlimit(RLIMIT_NOFILE, &limit);
}

/// glibc's heaps would keep the hundreds of megabytes that compiling took, and each thread's heap
/// would stay as large as it had ever been.
void keep_giving_memory_back([[maybe_unused]] const std::stop_token& stop) {
#ifdef __GLIBC__
  mallopt(M_TRIM_THRESHOLD, 256 << 10);
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  std::mutex mutex;
  std::unique_lock lock(mutex);
  for (std::condition_variable_any never; !stop.stop_requested();) {
    malloc_trim(0);
    never.wait_for(lock, stop, std::chrono::seconds(5), [] { return false; });
  }
#endif
}

std::function<void(const std::string&)> open_log(const std::string& path) {
  if (path.empty()) return {};
  const std::shared_ptr<FILE> file(
      path == "-" ? fdopen(dup(STDERR_FILENO), "a") : fopen(path.c_str(), "ae"),
      [](FILE* own) { return own ? fclose(own) : 0; });
  if (!file) throw Error(fmt::format("cannot write the log {}: {}", path, std::strerror(errno)));
  // One call writes the whole line, so those of several threads do not mix.
  return [file](const std::string& line) {
    fputs((line + '\n').c_str(), file.get());
    fflush(file.get());
  };
}

/// What clients call each model.
std::vector<std::string> names_of(const ServeArguments& serving) {
  std::vector<std::string> names = serving.names;
  if (names.size() > serving.models.size())
    throw UsageError("there is a --name for which there is no MODEL");
  names.insert(names.end(), serving.models.begin() + std::ssize(names), serving.models.end());
  std::set<std::string> seen;
  for (const std::string& name : names) {
    if (!seen.insert(name).second)
      throw UsageError(fmt::format("two models are called '{}': give each a --name", name));
  }
  return names;
}

bool is_language_model(const std::string& name) {
  if (is_snell_file(name, "graph") || is_snell_file(name, "compiled")) {
    throw UsageError(fmt::format(
        "{} is no language model: start `snell serve --store DIR`, and `snell deploy` a graph file",
        name));
  }
  StatusLine status;
  return model_kind(name, show_downloads(status)) == ModelKind::LanguageModel;
}

BatchedModel load_language_model(const ModelArguments& arguments, const BatchOptions& batch) {
  BatchedModel model = load_batched_model(arguments, batch);
  // Settings that would fail every request are refused now.
  model.check(std::vector<int32_t>{0}, {.sampling = arguments.sampling});
  compile_model(model, arguments);
  note(fmt::format("snell: {} is on {}, with a context of {} tokens and a KV cache of {}",
                   arguments.name, model.device().name(), model.context(),
                   model.status().cache_tokens));
  return model;
}

serve::Models load_models(ModelArguments arguments, const ServeArguments& serving,
                          serve::Metrics& metrics) {
  const std::vector<std::string> names = names_of(serving);
  std::vector<size_t> language, embedding;
  for (size_t i = 0; i < names.size(); i++)
    (is_language_model(serving.models[i]) ? language : embedding).push_back(i);
  serve::Models models;
  // These come first, since a KV cache takes what memory is left.
  for (const size_t i : embedding) {
    // Beside a language model, the options that shape a model are meant for that one.
    ModelArguments own =
        language.empty() ? arguments
                         : ModelArguments{.device = arguments.device, .threads = arguments.threads};
    own.name = serving.models[i];
    models.embedding.emplace_back(load_embedding_model(own), names[i]);
  }
  for (const size_t i : language) {
    arguments.name = serving.models[i];
    BatchOptions batch = serving.batch;
    batch.memory_share = 1 / static_cast<double>(language.size() - models.language.size());
    models.language.push_back(std::make_unique<serve::ServedModel>(
        names[i], load_language_model(arguments, batch), arguments.sampling, metrics));
  }
  return models;
}

/// Only the first rank listens. The others run their parts of its model's steps.
void follow_first_rank(ModelArguments arguments, const ServeArguments& serving) {
  arguments.name = serving.models[0];
  load_batched_model(arguments, serving.batch).follow();
}

std::shared_ptr<void> open_store(serve::HttpServer& server, const ModelArguments& model,
                                 serve::StoreOptions options) {
  options.device = model.device;
  options.threads = model.threads;
  options.libraries = model.options.libraries;
  return options.folder.empty() ? nullptr : serve::serve_store(server, options);
}

}  // namespace

void run_server(const ModelArguments& model, const ServeArguments& arguments, bool json) {
  if (arguments.models.empty() && arguments.store.folder.empty())
    throw UsageError("there is nothing to serve: give a MODEL, or --store");
  if (arguments.models.size() != 1 || !arguments.store.folder.empty())
    require_one_rank(model, "a server of several models, or with a store,");
  if (model.options.draft && arguments.models.size() != 1)
    throw UsageError("--draft is for a server of one MODEL");
  if (distributed::World().rank() > 0) return follow_first_rank(model, arguments);
  allow_many_files();
  serve::HttpOptions http = arguments.http;
  http.log = open_log(arguments.log);
  serve::HttpServer server(std::move(http));
  if (!arguments.models.empty())
    serve::add_model_routes(server, load_models(model, arguments, server.metrics()));
  const std::shared_ptr<void> store = open_store(server, model, arguments.store);
  const std::jthread trimmer(keep_giving_memory_back);

  const StopOnSignal guard(server);
  server.run([&] {
    if (json) return Json::object({{"url", server.url()}}).print();
    print_result("listening on " + server.url() + "\n");
  });
}

}  // namespace snell::cli
