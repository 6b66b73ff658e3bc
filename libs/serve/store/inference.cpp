// Requests wait in their model's queue. Whichever of their threads finds the model free runs the
// next batch for all of them, so nothing waits for a batch to fill.
#include "serve/store/model.hpp"

namespace snell::serve {

Buffers StoredModels::infer(const Handle& model, std::optional<Buffers> inputs,
                            const Request& request) {
  Job job{request, std::move(inputs)};
  if (job.inputs) {
    job.rows = model->interface.rows_of(*job.inputs);
    for (const auto& [name, tensor] : *job.inputs) job.bytes += tensor.bytes();
  }
  last_request_ = StoreClock::now();
  Lock lock(mutex_);
  model->queue.push_back(&job);
  while (!job.is_done) {
    if (!job.is_taken && request.is_abandoned()) {
      model->queue.remove(&job);
      throw Error("the request was abandoned");
    }
    if (!model->is_busy && (model->is_loaded || make_room())) {
      lead(*model, lock);
    } else {
      changed_.wait_for(lock, std::chrono::milliseconds(100));
    }
  }
  if (job.failure) std::rethrow_exception(job.failure);
  return std::move(job.outputs);
}

void StoredModels::lead(Model& model, Lock& lock) {
  const std::vector<Job*> jobs = take_batch(model);
  model.is_busy = model.is_loaded = true;
  lock.unlock();
  run_batch(model, jobs);
  if (model.runner && !model.runner->is_alive()) model.runner.reset();
  keep_a_spare();
  lock.lock();
  for (Job* job : jobs) job->is_done = true;
  model.is_busy = false;
  model.is_loaded = model.runner != nullptr;
  last_request_ = model.last_used = StoreClock::now();
  changed_.notify_all();
}

std::vector<StoredModels::Job*> StoredModels::take_batch(Model& model) const {
  std::vector<Job*> jobs;
  int64_t rows = 0;
  size_t bytes = 0;
  for (Job* job : model.queue) {
    const bool joins = jobs.empty() || (job->inputs && jobs[0]->inputs &&
                                        job->rows <= model.interface.most_rows - rows &&
                                        bytes + job->bytes <= mebibytes(options_.max_tensors) &&
                                        model.interface.can_join(*jobs[0]->inputs, *job->inputs));
    if (!joins) continue;
    rows += job->rows;
    bytes += job->bytes;
    job->is_taken = true;
    jobs.push_back(job);
  }
  model.queue.remove_if([](const Job* job) { return job->is_taken; });
  return jobs;
}

void StoredModels::load(Model& model, const std::function<bool()>& is_unwanted) {
  const StoreClock::time_point start = StoreClock::now();
  model.runner.reset();
  Lock turn(spare_turn_);
  std::unique_ptr<Runner> runner = std::move(spare_);
  turn.unlock();
  if (!runner || !runner->is_alive()) runner = std::make_unique<Runner>(options_);
  try {
    runner->call(order_for(model, model.interface.batch),
                 {"loading", options_.max_compile_seconds, is_unwanted});
  } catch (const HttpError& error) {
    throw HttpError(503, std::string("the model cannot be loaded: ") + error.what());
  }
  model.runner = std::move(runner);
  server_.metrics().add("snell_store_load_seconds", seconds_from(start));
}

void StoredModels::keep_a_spare() try {
  const std::scoped_lock turn(spare_turn_);
  if (!spare_) spare_ = std::make_unique<Runner>(options_);
} catch (const HttpError&) {  // NOLINT(bugprone-empty-catch): a load tries again, and reports it
}

void StoredModels::run_batch(Model& model, std::span<Job* const> jobs) {
  const bool is_alone = jobs.size() == 1;
  int64_t rows = 0;
  for (const Job* job : jobs) rows += job->rows;
  // Ending a process in the middle of a short run would make the next request load it again.
  const StoreClock::time_point begun = StoreClock::now();
  const auto is_unwanted = [&] {
    return seconds_from(begun) > 1 &&
           std::ranges::all_of(jobs, [](const Job* job) { return job->request.is_abandoned(); });
  };
  std::optional<StoreClock::time_point> start;
  double seconds = 0;
  std::exception_ptr failure;
  try {
    if (!model.runner || !model.runner->is_alive()) load(model, is_unwanted);
    if (!jobs[0]->inputs) return;
    std::vector<Buffers> requests;
    for (const Job* job : jobs) requests.push_back(*job->inputs);
    TensorMessage message = binary_message(is_alone ? requests[0] : model.interface.join(requests));
    {
      const std::scoped_lock turn(device_turn_);
      start = StoreClock::now();
      message = model.runner->call(message, {"running", options_.max_run_seconds, is_unwanted});
      seconds = seconds_from(*start);
    }
    const Buffers results = read_tensors(message.head.at("tensors"), message.data);
    for (int64_t row = 0; Job * job : jobs) {
      job->outputs = is_alone ? results : model.interface.cut(results, row, job->rows);
      row += job->rows;
    }
    server_.metrics().add("snell_store_requests_total", static_cast<double>(jobs.size()));
    server_.metrics().add("snell_store_runs_total", 1);
    server_.metrics().add("snell_store_run_seconds", seconds);
  } catch (const Runner::Cancelled&) {
    failure = std::make_exception_ptr(Error("the request was abandoned"));
  } catch (const std::exception&) {
    failure = std::current_exception();
    // One request's fault, or the size of the whole, must not fail the others.
    if (start && !is_alone) {
      for (size_t i = 0; i < jobs.size(); i++) run_batch(model, jobs.subspan(i, 1));
      return;
    }
  }
  if (failure && start) seconds = seconds_from(*start);
  for (Job* job : jobs) {
    job->failure = failure;
    const double share = rows > 0 ? static_cast<double>(job->rows) / static_cast<double>(rows)
                                  : 1 / static_cast<double>(jobs.size());
    if (start) catalog_.charge(job->request.key, {model.upload.name, 1, share * seconds});
  }
}

}  // namespace snell::serve
