// The other side of a Runner. Its first message names the device and the limits, and has no
// answer. The second names a model's folder, and is answered with the interface. Each later one
// holds the inputs of a run.
#include <fmt/core.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "serve/http/http.hpp"
#include "serve/store/interface.hpp"
#include "serve/store/runner.hpp"
#include "serve/store/store.hpp"

namespace snell::serve {
namespace {

/// Even in the middle of a run, and even if the server was killed outright.
void end_with_the_server() {
  std::thread([] {
    pollfd closed{STDIN_FILENO, POLLRDHUP};
    while (poll(&closed, 1, -1) <= 0) {
    }
    if (getpgrp() == getpid()) kill(0, SIGTERM);
    _exit(0);
  }).detach();
}

/// The compilers and the search's workers inherit these limits.
void limit_this_process(size_t bytes) {
  // The threads' stacks count as data, though little of them is ever touched.
  rlimit stack{};
  getrlimit(RLIMIT_STACK, &stack);
  const size_t stacks = (2 * std::thread::hardware_concurrency() + 2) *
                        std::min<size_t>(stack.rlim_cur, mebibytes(64));
  const rlimit data{bytes + stacks, bytes + stacks}, core{};
  setrlimit(RLIMIT_DATA, &data);
  setrlimit(RLIMIT_CORE, &core);
  std::ofstream("/proc/self/oom_score_adj") << 1000;
}

class GraphWorker {
 public:
  void serve() {
    TensorMessage request;
    if (channel_.receive(request, 0)) prepare(request.head);
    while (channel_.receive(request, SIZE_MAX)) channel_.send(answer(request));
  }

 private:
  void prepare(const nlohmann::json& settings) {
    options_ = {.device = settings.at("device"),
                .threads = settings.at("threads"),
                .libraries = settings.at("libraries"),
                .max_tensors = settings.at("max_tensors"),
                .max_memory = settings.at("max_memory")};
    limit_this_process(mebibytes(options_.max_memory));
    try {
      // A GPU's context is made at its first use.
      Device(options_.device, options_.threads).free_bytes();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): loading meets it again
    }
  }

  TensorMessage answer(const TensorMessage& request) {
    const auto refusal = [&](int status, std::string reason) {
      // Where the store lies is not the client's business.
      for (size_t at; !folder_.empty() && (at = reason.find(folder_)) != reason.npos;)
        reason.erase(at, folder_.size());
      return TensorMessage{{{"status", status}, {"error", reason.substr(0, 2000)}}};
    };
    try {
      return program_ ? run(request) : load(request.head);
    } catch (const HttpError& error) {
      return refusal(error.status, error.what());
    } catch (const OutOfMemory&) {
      return refusal(413, out_of_memory());
    } catch (const std::bad_alloc&) {
      return refusal(413, out_of_memory());
    } catch (const InternalError& error) {
      return refusal(500, std::string("a fault in Snell itself: ") + error.what());
    } catch (const Error& error) {
      return refusal(400, error.what());
    } catch (const std::exception& error) {
      return refusal(500, error.what());
    }
  }

  std::string out_of_memory() const {
    return fmt::format("the graph needs more memory than the limit of {} MiB, or than is free",
                       options_.max_memory);
  }

  TensorMessage load(const nlohmann::json& order) {
    folder_ = order.at("folder").get<std::string>() + "/";
    const Device device(options_.device, options_.threads);
    const std::string compiled = folder_ + "compiled";
    const bool searches = order.contains("search_seconds");
    try {
      if (!searches && CompiledFile::inspect(compiled).hardware == device.description()) {
        program_ = Program::load(compiled, device.name(), options_.threads);
        return {};
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is only made from the graph
    }

    bool has_begun = false;
    const auto announce = [&](const SearchProgress&) {
      return std::exchange(has_begun, true) || channel_.send({{{"searching", true}}});
    };
    const Program program =
        compile(Graph::load(folder_ + "graph", device),
                {.search = std::chrono::duration<double>(order.value("search_seconds", 0.0)),
                 .device = device,
                 .libraries = options_.libraries,
                 .on_progress = announce});
    const Interface interface(program.ports(), order.at("batch"));
    try {
      program.save(compiled);
    } catch (const Error& error) {
      fmt::print(stderr, "snell: warning: {}\n", error.what());
    }
    program_ = program;
    return {interface.saved()};
  }

  TensorMessage run(const TensorMessage& request) const {
    const Buffers inputs = read_tensors(request.head.at("tensors"), request.data);
    const std::vector<int64_t> symbols = program_.symbols(inputs);
    const Ports ports = program_.ports();
    double bytes = 0;
    for (size_t i = 0; const std::vector<int64_t>& shape : program_.output_shapes(symbols)) {
      auto size = static_cast<double>(size_of(ports.outputs[i++].type));
      for (const int64_t extent : shape) size *= static_cast<double>(extent);
      bytes += size;
    }
    if (bytes > static_cast<double>(mebibytes(options_.max_tensors))) {
      throw HttpError(413, fmt::format("the outputs would take {:.0f} bytes; the limit is {} MiB",
                                       bytes, options_.max_tensors));
    }
    // A GPU's memory is beyond the process's own limit.
    if (program_.scratch_bytes(symbols) > mebibytes(options_.max_memory))
      throw HttpError(413, out_of_memory());
    return binary_message(program_.run(inputs));
  }

  Channel channel_{STDIN_FILENO};
  std::string folder_;
  StoreOptions options_;
  Program program_;
};

}  // namespace

void work_for_store() {
  end_with_the_server();
  GraphWorker().serve();
}

}  // namespace snell::serve
