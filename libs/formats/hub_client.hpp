// One model's files on the Hugging Face Hub. Mirrors and proxies can be relied on to serve only
// ENDPOINT/MODEL/resolve/REVISION/FILE, so nothing but finding a GGUF file needs the Hub's API.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "http.hpp"
#include "hub_settings.hpp"
#include "snell/formats.hpp"

namespace snell {

using ProgressCallback = std::function<void(const DownloadProgress&)>;

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  ///< Names the content. Safe to use as a file name.
  std::optional<uint64_t> size;
};

struct Listing {
  std::string commit;
  std::vector<std::string> files;
  /// Why there are no files, if the server would not say.
  std::optional<Error> refusal;
};

class HubClient {
 public:
  HubClient(const HubSettings& settings, std::string repository);

  /// Nothing if the model has no such file.
  std::optional<RemoteFile> find(const std::string& revision, const std::string& file);

  /// Throws only if the server cannot be reached.
  Listing list(const std::string& revision);

  /// Appends to `partial` what it lacks of the file, resuming if the connection breaks.
  void download(const RemoteFile& file, const std::filesystem::path& partial,
                const ProgressCallback& on_progress);

  /// An error that names the model, the cause and the model's page.
  Error failure(std::string_view cause) const;

 private:
  std::string url_of(const std::string& revision, const std::string& file) const;
  Error unreachable(const NetworkError& error) const;
  Error refusal(const HttpResponse& response, const std::string& revision,
                const std::string& file) const;
  void download_once(const RemoteFile& file, const std::filesystem::path& partial,
                     const ProgressCallback& on_progress);

  std::string repository_;
  std::string page_;
  std::string api_;
  bool has_token_;
  HttpClient http_;
};

}  // namespace snell
