#include "hub_client.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <charconv>

#include "file.hpp"
#include "hub_cache.hpp"
#include "json.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

constexpr int max_fruitless_attempts = 3;
constexpr size_t max_listing_bytes = size_t{1} << 25;

// A large file lives on a content server. The Hub's redirect to it describes it in these headers.
constexpr const char* linked_etag = "x-linked-etag";
constexpr const char* linked_size = "x-linked-size";

std::string either_header(const HttpResponse& response, const char* first, const char* second) {
  return response.header(response.headers.contains(first) ? first : second);
}

std::string etag_of(const HttpResponse& response) {
  const std::string etag = either_header(response, linked_etag, "etag");
  const size_t start = etag.starts_with("W/") ? 2 : 0;
  return url_encode(trim(std::string_view(etag).substr(start), "\"."));
}

std::optional<uint64_t> size_of(const HttpResponse& response) {
  const std::string text = either_header(response, linked_size, "content-length");
  uint64_t size = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), size);
  return parsed.ec == std::errc() ? std::optional(size) : std::nullopt;
}

uint64_t bytes_in(const fs::path& path) { return has_file(path) ? fs::file_size(path) : 0; }

}  // namespace

HubClient::HubClient(const HubSettings& settings, std::string repository)
    : repository_(std::move(repository)),
      page_(fmt::format("{}/{}", settings.endpoint, repository_)),
      api_(fmt::format("{}/api/models/{}", settings.endpoint, repository_)),
      has_token_(!settings.http.bearer_token.empty()),
      http_(settings.http) {}

std::optional<RemoteFile> HubClient::find(const std::string& revision, const std::string& file) {
  HttpResponse response;
  try {
    response = http_.head(url_of(revision, file), linked_size);
  } catch (const NetworkError& error) {
    throw unreachable(error);
  }
  // A mirror may leave out the code.
  const std::string code = response.header("x-error-code");
  if (response.status == 404 && (code.empty() || code == "EntryNotFound")) return std::nullopt;
  if (response.status >= 400) throw refusal(response, revision, file);

  RemoteFile found{file, response.header("x-repo-commit"), etag_of(response), size_of(response)};
  if (!is_commit_hash(found.commit) || found.etag.empty()) {
    throw failure(fmt::format(
        "the answer for {} has no commit or ETag; check HF_ENDPOINT and any proxy", file));
  }
  return found;
}

Listing HubClient::list(const std::string& revision) {
  std::string body;
  const auto append = [&](uint64_t /*position*/, std::span<const std::byte> piece) {
    if (body.size() + piece.size() > max_listing_bytes)
      throw NetworkError("the answer is too long");
    body.append(reinterpret_cast<const char*>(piece.data()), piece.size());
  };
  HttpResponse response;
  try {
    response = http_.get(fmt::format("{}/revision/{}", api_, url_encode(revision)), 0, append);
  } catch (const NetworkError& error) {
    throw unreachable(error);
  }
  if (!response.ok()) return {.refusal = refusal(response, revision, "the list of files")};
  try {
    check_json_limits(api_, body);
    const auto answer = nlohmann::json::parse(body);
    Listing listing{answer.at("sha")};
    for (const auto& file : answer.at("siblings")) listing.files.push_back(file.at("rfilename"));
    if (is_commit_hash(listing.commit)) return listing;
  } catch (const std::exception&) {
    // Whatever is wrong with the answer, the advice is the same.
  }
  return {.refusal = failure("the list of files makes no sense; check HF_ENDPOINT and any proxy")};
}

void HubClient::download(const RemoteFile& file, const fs::path& partial,
                         const ProgressCallback& on_progress) {
  uint64_t furthest = bytes_in(partial);
  for (int fruitless = 0;;) {
    try {
      return download_once(file, partial, on_progress);
    } catch (const NetworkError& error) {
      if (const uint64_t reached = bytes_in(partial); reached > furthest) {
        furthest = reached;
      } else if (++fruitless == max_fruitless_attempts) {
        throw failure(fmt::format("the download of {} broke off ({}). Run again to resume it",
                                  file.name, error.what()));
      }
    }
  }
}

void HubClient::download_once(const RemoteFile& file, const fs::path& partial,
                              const ProgressCallback& on_progress) {
  const Descriptor output(partial, O_WRONLY | O_CREAT | O_APPEND);
  DownloadProgress progress{file.name, bytes_in(partial), file.size.value_or(0)};
  uint64_t& done = progress.done_bytes;
  const auto start_over = [&] {
    if (::ftruncate(output.get(), 0) != 0) throw errno_error(partial, "write");
    done = 0;
  };
  const auto report = [&] {
    if (on_progress) on_progress(progress);
  };
  const auto append = [&](uint64_t position, std::span<const std::byte> piece) {
    if (position != done) start_over();  // The server ignored the range.
    if (file.size && done + piece.size() > *file.size) {
      start_over();
      throw NetworkError(fmt::format("got more than its {} bytes", *file.size));
    }
    output.write(piece);
    done += piece.size();
    report();
  };

  if (done > progress.total_bytes) start_over();
  report();
  if (done != file.size) {
    const HttpResponse response = http_.get(url_of(file.commit, file.name), done, append);
    if (!response.ok()) throw refusal(response, file.commit, file.name);
  }
  if (!file.size) {
    progress.total_bytes = done;
    report();
  }
  if (bytes_in(partial) != progress.total_bytes) {
    throw NetworkError(fmt::format("got {} of {} bytes", bytes_in(partial), progress.total_bytes));
  }
  output.sync();
}

Error HubClient::failure(std::string_view cause) const {
  return Error(fmt::format("{}: {}. See {}", repository_, cause, page_));
}

std::string HubClient::url_of(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/resolve/{}/{}", page_, url_encode(revision), url_encode(file, "/"));
}

Error HubClient::unreachable(const NetworkError& error) const {
  return failure(fmt::format(
      "not a folder, not wholly in the cache, and the Hub cannot be reached ({}). Check the "
      "network and any proxy; a gated model also needs HF_TOKEN",
      error.what()));
}

Error HubClient::refusal(const HttpResponse& response, const std::string& revision,
                         const std::string& file) const {
  const std::string code = response.header("x-error-code");
  const char* advice = has_token_ ? "check that the token (HF_TOKEN, or the saved login) has access"
                                  : "set HF_TOKEN to an access token";
  if (code == "GatedRepo") {
    return failure(fmt::format("the model is gated. Accept its terms on its page, and {}", advice));
  }
  if (code == "RevisionNotFound")
    return failure(fmt::format("there is no revision '{}'", revision));
  // The Hub answers alike for a model that does not exist and for one that is private.
  if (code == "RepoNotFound" || response.status == 401 || response.status == 403) {
    return failure(fmt::format(
        "no such folder, and no such model is open to you (HTTP {} for {}). Check the spelling; "
        "if the model is private or gated, {}",
        response.status, file, advice));
  }
  return failure(
      fmt::format("the server answered HTTP {} for {}; try again later", response.status, file));
}

}  // namespace snell
