// The calls that only Linux has: memory, processes and loading code.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace snell {

size_t host_free_bytes();
/// The cores that this process may use, counting hardware threads of one core once.
int host_cores();
std::string host_model();
std::filesystem::path own_executable();

/// Loads a shared library from memory, and returns the address of `symbol`, which keeps it loaded.
std::shared_ptr<void> load_code(const std::string& library, const char* symbol);

/// A child that talks over its standard input and output. It dies with this object, and with the
/// thread that started it, whatever ends them.
class Process {
 public:
  /// Throws Error if the program cannot be started. With `merge_errors`, its standard error joins
  /// its output.
  explicit Process(const std::vector<std::string>& command, bool merge_errors = false);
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
