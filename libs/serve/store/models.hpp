// A store's models while the server runs: which are loaded, whose turn it is, and what is searched.
#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "serve/http/http.hpp"
#include "serve/store/catalog.hpp"
#include "serve/store/interface.hpp"
#include "serve/store/runner.hpp"
#include "serve/store/store.hpp"

namespace snell::serve {

class StoredModels {
 public:
  struct Model;
  using Handle = std::shared_ptr<Model>;
  struct Status {
    Upload upload;
    const Interface& interface;
    bool is_loaded;
  };

  StoredModels(HttpServer& server, const StoreOptions& options);

  /// Throws HttpError if there is none. A handle goes on working after a newer upload.
  Handle find(const std::string& name);
  std::vector<Handle> all();
  Status status(const Handle& model);
  Catalog& catalog() { return catalog_; }

  /// Takes the request's body. It returns when the graph is compiled, and safe on disk.
  Handle upload(const std::string& name, const std::string& batch, Request& request);
  void remove(const std::string& name);
  void unload(const Handle& model);
  /// Without inputs, it only loads the model.
  Buffers infer(const Handle& model, std::optional<Buffers> inputs, const Request& request);

 private:
  struct Job;
  using Lock = std::unique_lock<std::mutex>;

  void receive(Model& model, Request& request);
  static TensorMessage order_for(const Model& model, const std::string& batch);
  /// Unloads the least recently used until one more fits. False if all are at work.
  bool make_room();

  /// Runs the oldest jobs that can be joined, on the caller's thread.
  void lead(Model& model, Lock& lock);
  std::vector<Job*> take_batch(Model& model) const;
  void run_batch(Model& model, std::span<Job* const> jobs);
  void load(Model& model, const std::function<bool()>& is_unwanted);
  /// Opening a GPU takes longer than loading most models, so one process does it ahead of need.
  void keep_a_spare();

  void keep_house(const std::stop_token& stop);
  void unload_the_idle();
  bool is_quiet();
  void search(Model& model, const std::stop_token& stop);

  HttpServer& server_;
  const StoreOptions options_;
  Catalog catalog_;
  std::atomic<int64_t> stored_bytes_ = 0;

  std::mutex mutex_;  ///< For `models_`, and what is in them.
  std::condition_variable changed_;
  std::map<std::string, Handle> models_;
  std::mutex device_turn_, upload_turn_, commit_turn_, spare_turn_;
  std::unique_ptr<Runner> spare_;
  std::atomic<StoreClock::time_point> last_request_ = StoreClock::now();
  std::jthread housekeeper_;
};

}  // namespace snell::serve
