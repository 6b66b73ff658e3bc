// The graph store: uploaded graphs as endpoints of the Open Inference Protocol.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace snell::serve {

class HttpServer;

/// Sizes are in MiB.
struct StoreOptions {
  std::string folder;
  std::string device = "auto";
  int threads = 0;
  bool libraries = true;
  double search_seconds = 60;  ///< For each upload, in all.
  double idle_seconds = 300;   ///< After which a model is unloaded.
  int max_loaded = 8;
  int max_upload = 2048;
  int max_store = 65536;  ///< Of all the uploads together.
  int max_tensors = 64;   ///< The body of a request, and the outputs of a run.
  int max_memory = 8192;  ///< Of each process that works on a graph.
  double max_compile_seconds = 300;
  double max_run_seconds = 30;
};

/// Opens the store and adds its routes. The result must live as long as the server runs.
std::shared_ptr<void> serve_store(HttpServer& server, const StoreOptions& options);

/// The store starts its own program again with this one argument, which must lead to
/// `work_for_store`.
inline constexpr const char* store_worker_command = "store-worker";
void work_for_store();

}  // namespace snell::serve
