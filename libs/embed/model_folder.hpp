// The files of an embedder or a reranker, in a folder or on the Hub.
#pragma once

#include "snell/embedding_model.hpp"
#include "snell/nn/config.hpp"

namespace snell::embed {

/// The paths that it gives are absolute, so they may be given back to it as names.
class ModelFolder {
 public:
  using OnDownload = std::function<void(const DownloadProgress&)>;

  /// Downloads only the small files at the top.
  ModelFolder(std::string_view model, OnDownload on_download);

  ModelKind kind() const;
  /// A JSON file among those that are here already, if the model has it.
  std::optional<nn::Config> settings(const std::filesystem::path& name) const;
  /// Downloads the file if need be. Throws Error if the model lacks it.
  std::filesystem::path file(const std::filesystem::path& name) const;
  /// Downloads the weights at the top.
  void fetch_weights() const;
  const std::filesystem::path& path() const { return path_; }

 private:
  OnDownload on_download_;
  std::filesystem::path path_;
  /// The folder, or an id with its commit, so that all the files are of one version.
  std::string source_;
};

}  // namespace snell::embed
