// Runs the `snell` command as a user would.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "surroundings.hpp"
#include "tiny_model.hpp"

namespace snell {

using Words = std::vector<std::string>;

struct Outcome {
  int status = 0;  ///< As a shell gives it: 128 + N for signal N.
  std::string out;
  std::string err;
};

/// A running command, in a process group of its own. Its output goes to files in `scratch`.
class Command {
 public:
  Command(const Words& arguments, const fs::path& scratch,
          const fs::path& stdin_path = "/dev/null");
  Command(const Command&) = delete;
  ~Command();

  /// Whether stderr shows `text` within a minute.
  bool await_on_stderr(const std::string& text) const;
  /// Signals the whole group, as a terminal does.
  void press_ctrl_c() const;
  /// Kills the command alone, and none of its children.
  void kill_outright() const;
  Outcome wait();

 private:
  fs::path out_;
  fs::path err_;
  pid_t id_ = 0;
  bool running_ = true;
};

/// Runs `snell ARGUMENTS` to its end.
Outcome snell_command(const TinyModel& model, const Words& arguments,
                      const std::string& input = "");

/// SUBCOMMAND MODEL --device DEVICE FLAGS
Words on_model(const std::string& subcommand, const TinyModel& model, const Words& flags = {});

}  // namespace snell
