// The calls that only Linux has: memory, processes and loading code.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace snell {

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// The host's free memory, or what is left of a container's limit if that is less.
size_t host_free_bytes();
/// The cores that this process may use, counting hardware threads of one core once.
int host_cores();
std::string host_model();
/// The instruction set's extensions.
std::string host_features();
/// The program or the shared library that holds this code.
std::filesystem::path own_executable();

/// The path of a program on $PATH, or "" if there is none.
std::string find_program(const std::string& name);
/// The paths that match a shell pattern, in order.
std::vector<std::string> find_files(const std::string& pattern);
/// An environment variable's value, or "".
std::string environment(const char* name);

/// Returns null if it cannot be opened.
void* open_library(const std::string& name);
void close_library(void* library);
/// Returns null if the library lacks it.
void* find_symbol(void* library, const char* name);
/// Loads a shared library from memory, and returns the address of `symbol`, which keeps it loaded.
std::shared_ptr<void> load_code(const std::string& library, const char* symbol);

/// A child process, connected by its standard input and output. It is killed when this object is
/// destroyed, or when the thread that started it ends for any reason.
class Process {
 public:
  enum class Role : uint8_t {
    Tool,    ///< Its standard error joins its output.
    Worker,  ///< It leads a process group, which its tools join and which Ctrl-C does not reach.
  };
  /// Throws Error if the program cannot be started.
  Process(const std::vector<std::string>& command, Role role);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  /// Returns false if the child is gone.
  bool send(const std::string& bytes);
  /// Appends what arrives within the time. Returns false if the child has closed its output.
  bool receive(std::string& bytes, int milliseconds);
  /// Ends its input, collects its output and returns its exit status.
  int finish(std::string& output);

 private:
  int pid_ = -1;
  int socket_ = -1;
};

/// Makes SIGTERM end this worker's whole process group. Otherwise a compiler's own children would
/// keep running after the worker's parent is killed.
void end_tools_with_this_process();

/// A file that lives in memory, and that child processes can open by its path.
class MemoryFile {
 public:
  explicit MemoryFile(const std::string& content = "");
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile();
  std::string path() const;

 private:
  int descriptor_;
};

std::optional<std::string> read_file(const std::filesystem::path& path);

}  // namespace snell
