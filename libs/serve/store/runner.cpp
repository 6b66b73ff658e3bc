#include "serve/store/runner.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "serve/http/http.hpp"

namespace snell::serve {

bool Channel::transfer(char* bytes, size_t count, bool sends) const {
  while (count > 0) {
    const ssize_t moved = sends ? ::send(socket, bytes, count, MSG_NOSIGNAL | MSG_DONTWAIT)
                                : ::recv(socket, bytes, count, MSG_DONTWAIT);
    if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) return false;
    if (moved > 0) {
      bytes += moved;
      count -= moved;
      continue;
    }
    pollfd ready{socket, static_cast<short>(sends ? POLLOUT : POLLIN)};
    poll(&ready, 1, tick ? 10 : -1);
    if (tick) tick();
  }
  return true;
}

bool Channel::send(const TensorMessage& message) const {
  std::string head = json_text(message.head);
  const uint64_t lengths[] = {head.size(), message.data.size()};
  head.insert(0, reinterpret_cast<const char*>(lengths), sizeof(lengths));
  return transfer(head.data(), head.size(), true) &&
         transfer(const_cast<char*>(message.data.data()), message.data.size(), true);
}

bool Channel::receive(TensorMessage& message, size_t most_bytes) const {
  uint64_t lengths[2];
  if (!transfer(reinterpret_cast<char*>(lengths), sizeof(lengths), false) ||
      lengths[0] > mebibytes(1) || lengths[1] > most_bytes)
    return false;
  std::string head(lengths[0], '\0');
  message.data.resize(lengths[1]);
  if (!transfer(head.data(), head.size(), false) ||
      !transfer(message.data.data(), message.data.size(), false))
    return false;
  message.head = nlohmann::json::parse(head, nullptr, /*allow_exceptions=*/false);
  return message.head.is_object();
}

Runner::Runner(const StoreOptions& options) : most_bytes_(mebibytes(options.max_tensors)) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    throw HttpError(503, fmt::format("cannot start a process: {}", std::strerror(errno)));
  std::vector<char*> variables;
  for (char** variable = environ; *variable; variable++) {
    const std::string_view text = *variable;
    if (!text.starts_with("SNELL_API_KEY=") && !text.starts_with("HF_TOKEN="))
      variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  const char* arguments[] = {"snell", store_worker_command, nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  // It leads a group, which its compilers join, and which Ctrl-C does not reach.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&process_, "/proc/self/exe", &actions, &attributes,
                                const_cast<char**>(arguments), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  socket_ = ends[0];
  if (error != 0) {
    close(socket_);
    throw HttpError(503, fmt::format("cannot start a process: {}", std::strerror(error)));
  }
  Channel{socket_}.send({{{"device", options.device},
                          {"threads", options.threads},
                          {"libraries", options.libraries},
                          {"max_memory", options.max_memory},
                          {"max_tensors", options.max_tensors}}});
}

int Runner::end() {
  if (socket_ < 0) return 0;
  kill(-process_, SIGTERM);  // A compiler then removes its temporary files.
  kill(process_, SIGKILL);
  close(std::exchange(socket_, -1));
  int status = 0;
  while (waitpid(process_, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

bool Runner::is_alive() const {
  pollfd closed{socket_, POLLRDHUP};
  return socket_ >= 0 && poll(&closed, 1, 0) <= 0;
}

TensorMessage Runner::call(const TensorMessage& request, const Patience& patience) {
  return exchange(&request, patience);
}

TensorMessage Runner::exchange(const TensorMessage* request, const Patience& patience) {
  const StoreClock::time_point start = StoreClock::now();
  const auto tick = [&] {
    const bool is_late = seconds_from(start) > patience.seconds;
    if (!is_late && !(patience.is_unwanted && patience.is_unwanted())) return;
    end();
    if (!is_late) throw Cancelled();
    throw HttpError(
        504, fmt::format("{} took more than the limit of {} s", patience.task, patience.seconds));
  };
  const Channel channel{socket_, tick};
  TensorMessage reply;
  if ((request && !channel.send(*request)) || !channel.receive(reply, most_bytes_)) {
    const int status = end();
    throw HttpError(500,
                    fmt::format("the graph's process ended while {}: {}", patience.task,
                                WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited"));
  }
  if (reply.head.contains("error")) throw HttpError(reply.head.at("status"), reply.head["error"]);
  return reply;
}

}  // namespace snell::serve
