// What a test changes around the code that it runs: variables, the cache and child processes.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <thread>

/// An environment variable's value for as long as this lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* previous = std::getenv(name)) previous_ = previous;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable() { previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

/// A temporary folder, inside which lies the cache for as long as this lives.
class EmptyCache {
 public:
  EmptyCache() = default;
  EmptyCache(const EmptyCache&) = delete;
  ~EmptyCache() { std::filesystem::remove_all(folder); }

  /// Writes a shell script in `folder`, which it knows as $here, and returns its path.
  std::string script(const std::string& text) const {
    const std::filesystem::path file = folder / "script";
    std::ofstream(file) << "#!/bin/sh\nhere=$(dirname \"$0\")\n" << text << "\n";
    std::filesystem::permissions(file, std::filesystem::perms::owner_all);
    return file;
  }

  const std::filesystem::path folder = make_folder();
  const std::filesystem::path path = folder / "cache";

 private:
  static std::filesystem::path make_folder() {
    std::string pattern = std::filesystem::temp_directory_path() / "snell test XXXXXX";
    return mkdtemp(pattern.data());
  }

  ScopedVariable variable_{"SNELL_CACHE_DIR", path};
};

/// Whether `holds` becomes true within the time.
inline bool eventually(std::chrono::seconds limit, const auto& holds) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

/// While this lives, this process adopts its orphaned descendants, and so can wait for them.
class Descendants {
 public:
  Descendants() { prctl(PR_SET_CHILD_SUBREAPER, 1); }
  Descendants(const Descendants&) = delete;
  ~Descendants() { prctl(PR_SET_CHILD_SUBREAPER, 0); }

  bool all_end_within_a_second() const {
    return eventually(std::chrono::seconds(1), [] {
      pid_t ended = 1;
      while (ended > 0) ended = waitpid(-1, nullptr, WNOHANG);
      return ended < 0;
    });
  }
};
