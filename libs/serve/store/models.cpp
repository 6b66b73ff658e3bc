// Uploading, listing and removing models.
#include <fcntl.h>
#include <fmt/core.h>

#include "formats/file.hpp"
#include "serve/store/model.hpp"

namespace snell::serve {
namespace {

constexpr size_t longest_model_name = 128;

void check_model_name(const std::string& name) {
  const auto is_plain = [](char c) {
    return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
  };
  const auto is_allowed = [&](char c) { return is_plain(c) || c == '.' || c == '_' || c == '-'; };
  if (name.size() > longest_model_name || !is_plain(name[0]) ||
      !std::ranges::all_of(name, is_allowed)) {
    throw Error(fmt::format(
        "a model's name is up to {} letters, digits, '.', '_' and '-', and starts with a letter or "
        "a digit",
        longest_model_name));
  }
}

/// A search or a compilation that was killed may have left a part of a file.
void remove_partial_files(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == ".partial") std::filesystem::remove(entry.path(), ignored);
  }
}

}  // namespace

StoredModels::Model::Model(StoredModels& store, Upload given, bool is_listed)
    : store(store),
      upload(std::move(given)),
      folder(store.catalog_.path_of(upload.folder)),
      is_listed(is_listed) {
  store.stored_bytes_ += upload.bytes;
}

StoredModels::Model::~Model() {
  runner.reset();
  store.stored_bytes_ -= upload.bytes;
  std::error_code ignored;
  if (!is_listed) std::filesystem::remove_all(folder, ignored);
}

StoredModels::StoredModels(HttpServer& server, const StoreOptions& options)
    : server_(server), options_(options), catalog_(options.folder) {
  for (const Upload& upload : catalog_.uploads()) {
    const Handle& model = models_[upload.name] = std::make_shared<Model>(*this, upload, true);
    model->interface = Interface(nlohmann::json::parse(upload.interface));
    remove_partial_files(model->folder);
  }
  using enum Metrics::Kind;
  Metrics& metrics = server.metrics();
  metrics.declare("snell_store_requests_total", Counter, "Inferences that were answered.");
  metrics.declare("snell_store_runs_total", Counter, "The batches that answered them.");
  metrics.declare("snell_store_run_seconds", Histogram, "The time of a batch.");
  metrics.declare("snell_store_load_seconds", Histogram, "The time to bring a model back.");
  metrics.declare("snell_store_searching", Gauge, "1 while a model is searched.");
  metrics.declare("snell_store_bytes", Gauge, "The size of the uploads.",
                  [this] { return stored_bytes_.load(); });
  metrics.declare("snell_store_loaded_models", Gauge, "Models that are loaded.", [this] {
    return std::ranges::count_if(all(), [&](const Handle& x) { return status(x).is_loaded; });
  });
  keep_a_spare();
  housekeeper_ = std::jthread([this](const std::stop_token& stop) { keep_house(stop); });
}

StoredModels::Handle StoredModels::find(const std::string& name) {
  const Lock lock(mutex_);
  const auto found = models_.find(name);
  if (found == models_.end()) throw HttpError(404, fmt::format("there is no model '{}'", name));
  return found->second;
}

std::vector<StoredModels::Handle> StoredModels::all() {
  const Lock lock(mutex_);
  std::vector<Handle> list;
  for (const auto& [name, model] : models_) list.push_back(model);
  return list;
}

StoredModels::Status StoredModels::status(const Handle& model) {
  const Lock lock(mutex_);
  return {model->upload, model->interface, model->is_loaded};
}

TensorMessage StoredModels::order_for(const Model& model, const std::string& batch) {
  remove_partial_files(model.folder);
  return {{{"folder", model.folder.string()}, {"batch", batch}}};
}

void StoredModels::receive(Model& model, Request& request) {
  try {
    const snell::Descriptor file(model.folder / "graph", O_WRONLY | O_CREAT | O_EXCL);
    request.read_body([&](std::string_view piece) {
      model.upload.bytes += std::ssize(piece);
      if (std::cmp_greater(stored_bytes_ += std::ssize(piece), mebibytes(options_.max_store)))
        throw HttpError(507,
                        fmt::format("the store is full: its limit is {} MiB", options_.max_store));
      file.write(std::as_bytes(std::span(piece)));
    });
    file.sync();
  } catch (const HttpError&) {
    throw;
  } catch (const Error& error) {
    const std::string_view reason = error.what();
    throw HttpError(507, fmt::format("cannot keep the upload{}", reason.substr(reason.rfind(':'))));
  }
}

StoredModels::Handle StoredModels::upload(const std::string& name, const std::string& batch,
                                          Request& request) {
  check_model_name(name);
  Handle model =
      std::make_shared<Model>(*this, Upload{.name = name, .folder = catalog_.make_folder()}, false);
  receive(*model, request);
  std::unique_ptr<Runner> runner;
  try {
    const std::scoped_lock turn(upload_turn_);
    runner = std::make_unique<Runner>(options_);
    const nlohmann::json interface =
        runner
            ->call(order_for(*model, batch), {"compiling", options_.max_compile_seconds,
                                              [&] { return request.is_abandoned(); }})
            .head;
    model->interface = Interface(interface);
    model->upload.interface = json_text(interface);
  } catch (const Runner::Cancelled&) {
    throw Error("the upload was abandoned");
  } catch (const HttpError& error) {
    throw HttpError(error.status == 503 ? 503 : 422, error.what());
  }

  Handle older;  // It ends after the locks have been given up.
  const std::scoped_lock turn(commit_turn_);
  Lock lock(mutex_);
  if (const auto found = models_.find(name); found != models_.end()) older = found->second;
  lock.unlock();
  model->upload.version = older ? older->upload.version + 1 : 1;
  catalog_.put(model->upload);
  lock.lock();
  if (older) older->is_listed = false;
  model->is_listed = true;
  model->last_used = StoreClock::now();
  models_[name] = model;
  if (make_room()) model->set_runner(std::move(runner));
  return model;
}

void StoredModels::remove(const std::string& name) {
  const std::scoped_lock turn(commit_turn_);
  const Handle model = find(name);
  catalog_.erase(name);
  const Lock lock(mutex_);
  model->is_listed = false;
  models_.erase(name);
}

void StoredModels::unload(const Handle& model) {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !model->is_busy; });
  model->set_runner(nullptr);
}

bool StoredModels::make_room() {
  int loaded = 0;
  Model* oldest = nullptr;
  for (const auto& [name, model] : models_) {
    loaded += model->is_loaded;
    if (model->is_loaded && !model->is_busy && (!oldest || model->last_used < oldest->last_used))
      oldest = model.get();
  }
  if (loaded < options_.max_loaded) return true;
  if (oldest) oldest->set_runner(nullptr);
  return oldest != nullptr;
}

}  // namespace snell::serve
