// `snell serve`: the protocols on one HTTP server, until a signal ends it.
#include <sys/resource.h>

#include <atomic>
#include <csignal>

#include "json.hpp"
#include "model.hpp"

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

}  // namespace

void run_server(const ModelArguments&, const ServeArguments& arguments, bool json) {
  allow_many_files();
  serve::HttpServer server(arguments.http);

  const StopOnSignal guard(server);
  server.run([&] {
    if (json) return Json::object({{"url", server.url()}}).print();
    print_result("listening on " + server.url() + "\n");
  });
}

}  // namespace snell::cli
