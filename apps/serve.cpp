// `snell serve`: the protocols on one HTTP server, until a signal ends it.
#include <fmt/core.h>
#include <malloc.h>
#include <sys/resource.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <thread>

#include "cluster.hpp"
#include "json.hpp"
#include "model.hpp"
#include "serve/openai/openai.hpp"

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

void add_language_model(serve::HttpServer& server, const ModelArguments& arguments,
                        const ServeArguments& serving) {
  BatchedModel model = load_batched_model(arguments, serving.batch);
  // Settings that would fail every request are refused now.
  model.check(std::vector<int32_t>{0}, {.sampling = arguments.sampling});
  compile_model(model, arguments);
  note(fmt::format("snell: on {}, with a context of {} tokens and a KV cache of {}",
                   model.device().name(), model.context(), model.status().cache_tokens));
  serve::add_openai_routes(server, std::move(model),
                           serving.name.empty() ? arguments.name : serving.name,
                           arguments.sampling);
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
  require_one_rank(model, "a server");
  if (model.name.empty() && arguments.store.folder.empty())
    throw UsageError("there is nothing to serve: give a MODEL, or --store");
  if (is_snell_file(model.name, "graph") || is_snell_file(model.name, "compiled")) {
    throw UsageError(fmt::format(
        "{} is no language model: start `snell serve --store DIR`, and `snell deploy` a graph file",
        model.name));
  }
  allow_many_files();
  serve::HttpServer server(arguments.http);
  if (!model.name.empty()) add_language_model(server, model, arguments);
  const std::shared_ptr<void> store = open_store(server, model, arguments.store);
  const std::jthread trimmer(keep_giving_memory_back);

  const StopOnSignal guard(server);
  server.run([&] {
    if (json) return Json::object({{"url", server.url()}}).print();
    print_result("listening on " + server.url() + "\n");
  });
}

}  // namespace snell::cli
