#include "embed/model_folder.hpp"

#include "embed/network.hpp"

namespace snell::embed {

ModelFolder::ModelFolder(std::string_view model, OnDownload on_download)
    : on_download_(std::move(on_download)),
      path_(fetch_model(model, ModelFiles::Config, on_download_)),
      source_(model) {
  // A snapshot in the cache is named after its commit.
  if (path_ != model)
    source_ = source_.substr(0, source_.find('@')) + "@" + path_.filename().string();
  path_ = absolute(path_);
}

std::optional<nn::Config> ModelFolder::settings(const std::filesystem::path& name) const {
  std::error_code ignored;
  if (!exists(symlink_status(path_ / name, ignored))) return std::nullopt;
  return nn::Config(path_ / name);
}

std::filesystem::path ModelFolder::file(const std::filesystem::path& name) const {
  return absolute(fetch_file(source_, name.lexically_normal(), on_download_));
}

void ModelFolder::fetch_weights() const { fetch_model(source_, ModelFiles::All, on_download_); }

ModelKind ModelFolder::kind() const {
  if (settings("modules.json")) {
    const auto saved = settings("config_sentence_transformers.json");
    const bool scores = saved && (*saved)["model_type"].text("") == "CrossEncoder";
    return scores ? ModelKind::Reranker : ModelKind::Embedder;
  }
  const std::optional<nn::Config> config = settings("config.json");
  if (!config || !config->is_object()) return ModelKind::LanguageModel;
  if (classifies_sequences(*config)) return ModelKind::Reranker;
  return is_encoder(*config) ? ModelKind::Embedder : ModelKind::LanguageModel;
}

}  // namespace snell::embed

namespace snell {

ModelKind model_kind(std::string_view model,
                     const std::function<void(const DownloadProgress&)>& on_download) {
  return embed::ModelFolder(model, on_download).kind();
}

}  // namespace snell
