#include "command.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iterator>

namespace snell {
namespace {

std::string contents(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

Command::Command(const Words& arguments, const fs::path& scratch, const fs::path& stdin_path)
    : out_(scratch / "stdout"), err_(scratch / "stderr") {
  std::vector<const char*> words = {SNELL_COMMAND};
  for (const std::string& word : arguments) words.push_back(word.c_str());
  words.push_back(nullptr);
  fs::remove(out_);
  fs::remove(err_);
  id_ = fork();
  if (id_ < 0) throw Error("cannot start a process");
  if (id_ > 0) return;
  setpgid(0, 0);
  std::signal(SIGINT, SIG_DFL);  // A shell leaves it ignored in a background job.
  dup2(open(stdin_path.c_str(), O_RDONLY | O_NOCTTY), STDIN_FILENO);
  dup2(open(out_.c_str(), O_WRONLY | O_CREAT, 0600), STDOUT_FILENO);
  dup2(open(err_.c_str(), O_WRONLY | O_CREAT, 0600), STDERR_FILENO);
  execv(words[0], const_cast<char* const*>(words.data()));
  _exit(127);
}

Command::~Command() {
  if (!running_) return;
  kill(-id_, SIGKILL);
  wait();
}

bool Command::await_on_stderr(const std::string& text) const {
  return eventually(std::chrono::minutes(1),
                    [&] { return contents(err_).find(text) != std::string::npos; });
}

void Command::press_ctrl_c() const { kill(-id_, SIGINT); }

void Command::kill_outright() const { kill(id_, SIGKILL); }

Outcome Command::wait() {
  int status = 0;
  waitpid(id_, &status, 0);
  running_ = false;
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), contents(out_),
          contents(err_)};
}

Outcome snell_command(const TinyModel& model, const Words& arguments, const std::string& input) {
  model.write("stdin", input);
  return Command(arguments, model.folder, model.folder / "stdin").wait();
}

Words on_model(const std::string& subcommand, const TinyModel& model, const Words& flags) {
  Words words = {subcommand, model.folder, "--device", test_device()};
  // Its programs would double the time that compiling takes.
  const bool may_guess = subcommand == "run" || subcommand == "tune";
  if (may_guess && std::ranges::count(flags, "--draft") == 0)
    words.emplace_back("--no-speculation");
  words.insert(words.end(), flags.begin(), flags.end());
  return words;
}

}  // namespace snell
