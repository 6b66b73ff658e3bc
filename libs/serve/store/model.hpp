// One upload, and a request that waits for it.
#pragma once

#include "serve/store/models.hpp"

namespace snell::serve {

struct StoredModels::Job {
  const Request& request;
  std::optional<Buffers> inputs;
  int64_t rows = 0;
  size_t bytes = 0;
  bool is_taken = false, is_done = false;
  Buffers outputs;
  std::exception_ptr failure;
};

struct StoredModels::Model {
  Model(StoredModels& store, Upload upload, bool is_listed);
  /// One that is not listed takes its files with it.
  ~Model();

  StoredModels& store;
  Upload upload;
  const std::filesystem::path folder;
  Interface interface;
  bool is_listed;

  std::list<Job*> queue;
  /// Whether a thread is at work on a batch. `runner` is then that thread's alone.
  bool is_busy = false;
  bool is_loaded = false;
  std::unique_ptr<Runner> runner;
  StoreClock::time_point last_used = StoreClock::now();

  void set_runner(std::unique_ptr<Runner> next) {
    runner = std::move(next);
    is_loaded = runner != nullptr;
  }
};

}  // namespace snell::serve
