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

struct Lookup {
  std::optional<RemoteFile> file;
  /// The Hub itself said that there is no such file. A plain 404 may be a proxy's mistake.
  bool is_known_absent = false;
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

  /// A patient client, as a new one is, waits and asks again when the server is busy or failing.
  /// One that can fall back on the cache need not.
  void set_patient(bool is_patient);

  Lookup find(const std::string& revision, const std::string& file);

  /// Throws only if the server cannot be reached.
  Listing list(const std::string& revision);

  /// Appends to `partial` what it lacks of the file, resuming if the connection breaks. Returns
  /// only if the result matches the file's checksum.
  void download(const RemoteFile& file, const std::filesystem::path& partial,
                const ProgressCallback& on_progress);

  /// An error that names the model, the cause and the model's page.
  Error failure(std::string_view cause) const;

 private:
  using Send = std::function<HttpResponse()>;
  /// Sends a request until its status is one that will last, or patience ends.
  HttpResponse send_until_settled(const Send& send) const;
  /// The same, for a short answer: a connection that fails is tried once more, too.
  HttpResponse ask(const Send& send) const;
  void download_resuming(const RemoteFile& file, const std::filesystem::path& partial,
                         const ProgressCallback& on_progress);
  std::string url_of(const std::string& revision, const std::string& file) const;
  Error unreachable(const NetworkError& error) const;
  Error refusal(const HttpResponse& response, const std::string& revision,
                const std::string& file) const;
  void download_once(const RemoteFile& file, const std::filesystem::path& partial,
                     const ProgressCallback& on_progress);

  std::string repository_;
  std::string page_;
  std::string api_;
  HubSettings settings_;
  bool is_patient_ = true;
  HttpClient http_;
};

}  // namespace snell
