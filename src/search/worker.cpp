// A message is its length and then its fields, as they lie in memory. A request starts with its
// kind; a reply is whether it succeeded, and the result or the reason.
#include "search/worker.hpp"

#include <cstring>
#include <iostream>
#include <utility>

#include "runtime/codec.hpp"

/// Defined by snell/device.hpp in a program that is built with the installed package, else null.
extern "C" [[gnu::weak]] const char snell_installed_worker[];

namespace snell {
namespace {

/// Change these numbers whenever the messages change, so that a worker of another build refuses
/// them.
enum class Request : uint8_t { Compile = 5, Run };

constexpr double compile_time_limit = 30;
constexpr double setup_time_limit = 5;
constexpr double setup_bytes_per_second = 2e8;

std::string answer(Backend& backend, std::optional<Bench>& bench, Stopwatch& idle,
                   std::string message) {
  Codec<true> reader{std::move(message)};
  Request request{};
  reader(request);
  if (request == Request::Compile) {
    std::string source;
    reader(source);
    return backend.compile(source);
  }
  if (request != Request::Run) fail("snell-worker is of another version");
  Setup setup;
  Trial trial;
  reader(setup, trial);
  if (!setup.operands.empty()) bench.emplace(backend, std::move(setup), idle);
  if (!bench) fail("a trial came before its setup");
  return encode(bench->run(trial));
}

}  // namespace

std::string find_worker() {
  if (const std::string chosen = environment("SNELL_WORKER"); !chosen.empty())
    return find_program(chosen);
  const std::filesystem::path folder = own_executable().parent_path();
  for (const std::string& name : std::vector<std::string>{
           folder / "snell-worker", snell_installed_worker ? snell_installed_worker : "",
           folder / "../bin/snell-worker", "snell-worker",
           std::filesystem::path(SNELL_INSTALLED_PROGRAMS) / "snell-worker"}) {
    if (name.empty()) continue;
    if (std::string path = find_program(name); !path.empty()) return path;
  }
  return "";
}

void serve_requests(const Device& device) {
  end_tools_with_this_process();
  Stopwatch idle;
  std::optional<Bench> bench;
  for (size_t size = 0; std::cin.read(reinterpret_cast<char*>(&size), sizeof(size));) {
    std::string message(size, '\0');
    if (!std::cin.read(message.data(), std::ssize(message))) return;
    try {
      message = encode(true, answer(*device.backend(), bench, idle, std::move(message)));
    } catch (const Error& error) {
      message = encode(false, std::string(error.what()));
    }
    std::cout << encode(message) << std::flush;
  }
}

Worker::Worker(const Backend& backend)
    : command_{find_worker(), backend.name(), std::to_string(backend.target().units)} {}

void Worker::send(const std::string& message, double time_limit) {
  if (!process_) process_.emplace(command_, Process::Role::Worker);
  process_->send(encode(std::string(message)));
  busy_ = true;
  watch_ = {};
  time_limit_ = time_limit;
}

void Worker::compile(const std::string& source) {
  send(encode(Request::Compile, std::string(source)), compile_time_limit);
}

Outcome Worker::run(Setup& setup, Trial trial, double time_limit,
                    const std::function<void()>& tick) {
  if (std::exchange(setup_, &setup) == &setup) {
    send(encode(Request::Run, Setup(), trial), time_limit);
  } else {
    for (const Operand& operand : setup.operands)
      time_limit += static_cast<double>(operand.bytes()) / setup_bytes_per_second;
    send(encode(Request::Run, setup, trial), time_limit + setup_time_limit);
  }
  std::optional<std::string> reply;
  while (!(reply = poll(10))) tick();
  Outcome outcome;
  Codec<true>{std::move(*reply)}(outcome);
  return outcome;
}

std::optional<std::string> Worker::poll(int milliseconds) {
  const bool alive = process_ && process_->receive(received_, milliseconds);
  size_t size = 0;
  std::memcpy(&size, received_.data(), std::min(sizeof(size), received_.size()));
  const bool complete = received_.size() > sizeof(size) && received_.size() - sizeof(size) >= size;
  if (!complete && alive && watch_.seconds() < time_limit_) return std::nullopt;
  busy_ = false;
  bool succeeded = false;
  std::string result = alive ? "it did not finish in time" : "it ended its worker";
  Codec<true> reader{std::exchange(received_, {}), sizeof(size)};
  if (complete) reader(succeeded, result);
  if (succeeded) return result;
  stop();
  throw Error(result);
}

void Worker::stop() {
  process_.reset();
  forget_setup();
}

}  // namespace snell
