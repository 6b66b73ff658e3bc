// What the store does between requests: it unloads idle models, and searches for faster plans.
#include <fmt/core.h>

#include "serve/store/model.hpp"

namespace snell::serve {
namespace {

/// A search starts only after so long without a request.
constexpr double quiet_seconds = 1;

}  // namespace

void StoredModels::keep_house(const std::stop_token& stop) {
  for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    unload_the_idle();
    if (!is_quiet() || options_.search_seconds <= 0) continue;
    Handle next;
    {
      const Lock lock(mutex_);
      for (const auto& [name, model] : models_) {
        if (model->upload.plan == Upload::Plan::First &&
            (!next || model->last_used > next->last_used))
          next = model;
      }
    }
    if (next) search(*next, stop);
  }
}

void StoredModels::unload_the_idle() {
  const Lock lock(mutex_);
  for (const auto& [name, model] : models_) {
    if (!model->is_busy && seconds_from(model->last_used) > options_.idle_seconds)
      model->set_runner(nullptr);
  }
}

bool StoredModels::is_quiet() {
  if (server_.requests() > 0) last_request_ = StoreClock::now();
  return seconds_from(last_request_) >= quiet_seconds;
}

/// What a search finds is in the cache at once, so one that is cut short goes on from there. The
/// process that finishes it has the better plan, and takes over between two batches.
void StoredModels::search(Model& model, const std::stop_token& stop) {
  const auto is_unwanted = [&] {
    unload_the_idle();
    const Lock lock(mutex_);
    return stop.stop_requested() || !is_quiet() || !model.is_listed;
  };
  const double left = std::max(options_.search_seconds - model.upload.search_seconds, 0.0);
  TensorMessage order = order_for(model, model.interface.batch);
  order.head["search_seconds"] = left;
  const Runner::Patience patience{"searching", options_.max_compile_seconds + left, is_unwanted};
  std::optional<StoreClock::time_point> start;
  std::unique_ptr<Runner> runner;
  Upload::Plan plan = Upload::Plan::Searched;
  server_.metrics().add("snell_store_searching", 1);
  try {
    runner = std::make_unique<Runner>(options_);
    if (runner->call(order, patience).head.contains("searching")) {
      start = StoreClock::now();
      runner->await(patience);
    }
  } catch (const Runner::Cancelled&) {
    plan = Upload::Plan::First;
  } catch (const std::exception& error) {
    fmt::print(stderr, "snell: warning: {} keeps its first plan: {}\n", model.upload.name,
               error.what());
    plan = Upload::Plan::Unsearchable;
  }
  server_.metrics().add("snell_store_searching", -1);

  Lock lock(mutex_);
  if (start) model.upload.search_seconds += seconds_from(*start);
  if (plan == Upload::Plan::Searched) {
    changed_.wait(lock, [&] { return !model.is_busy; });
    if (model.is_loaded) model.runner.swap(runner);
  }
  model.upload.plan = plan;
  const Upload upload = model.upload;
  lock.unlock();
  catalog_.note_search(upload);
}

}  // namespace snell::serve
