#include "hub_client.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <charconv>
#include <thread>

#include "etag.hpp"
#include "file.hpp"
#include "hub_cache.hpp"
#include "json.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

constexpr int max_fruitless_attempts = 3;
constexpr int max_retries = 5;
constexpr std::chrono::milliseconds first_pause{500};
constexpr std::chrono::minutes longest_pause{5};  // The Hub counts requests over this time.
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

std::optional<uint64_t> leading_number(std::string_view text) {
  uint64_t number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  return parsed.ec == std::errc() ? std::optional(number) : std::nullopt;
}

std::optional<uint64_t> size_of(const HttpResponse& response) {
  return leading_number(either_header(response, linked_size, "content-length"));
}

bool is_plain_not_found(const HttpResponse& response) {
  return response.status == 404 && response.header("x-error-code").empty();
}

bool is_passing_trouble(long status) {
  return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

/// What the server asks for, or else twice as long each time. The Hub gives the seconds until its
/// limit is lifted as `RateLimit: "api";r=0;t=55`.
std::chrono::milliseconds pause_before_retry(const HttpResponse& response, int retries) {
  std::optional<uint64_t> seconds = leading_number(response.header("retry-after"));
  const std::string limit = response.status == 429 ? response.header("ratelimit") : "";
  if (const size_t at = limit.rfind("t="); !seconds && at != std::string::npos)
    seconds = leading_number(limit.substr(at + 2));
  if (!seconds) return first_pause * (1 << retries);
  return std::chrono::seconds(std::min<uint64_t>(*seconds, INT32_MAX));
}

uint64_t bytes_in(const fs::path& path) { return has_file(path) ? fs::file_size(path) : 0; }

}  // namespace

HubClient::HubClient(const HubSettings& settings, std::string repository)
    : repository_(std::move(repository)),
      page_(fmt::format("{}/{}", settings.endpoint, repository_)),
      api_(fmt::format("{}/api/models/{}", settings.endpoint, repository_)),
      settings_(settings),
      http_(settings.http) {}

void HubClient::set_patient(bool is_patient) {
  is_patient_ = is_patient;
  http_.set_timeout(is_patient ? settings_.http.timeout : settings_.check_timeout);
}

HttpResponse HubClient::send_until_settled(const Send& send) const {
  for (int retries = 0;; retries++) {
    HttpResponse response = send();
    if (!is_patient_) return response;
    // A mirror may answer so for every file that is not there, so this gets one retry, at once.
    if (is_plain_not_found(response) && retries == 0) continue;
    if (!is_passing_trouble(response.status) || retries == max_retries) return response;
    const std::chrono::milliseconds pause = pause_before_retry(response, retries);
    if (pause > longest_pause) return response;
    if (pause >= std::chrono::seconds(4)) {
      print_warning(fmt::format("{}: the server answered HTTP {}; trying again in {} s",
                                repository_, response.status, pause.count() / 1000));
    }
    std::this_thread::sleep_for(pause);
  }
}

HttpResponse HubClient::ask(const Send& send) const {
  for (bool is_last = !is_patient_;; is_last = true) {
    try {
      return send_until_settled(send);
    } catch (const NetworkError& error) {
      if (is_last) throw unreachable(error);
    }
  }
}

Lookup HubClient::find(const std::string& revision, const std::string& file) {
  const HttpResponse response =
      ask([&] { return http_.head(url_of(revision, file), linked_size); });
  if (is_plain_not_found(response)) return {};
  if (response.status == 404 && response.header("x-error-code") == "EntryNotFound")
    return {.is_known_absent = true};
  if (response.status >= 400) throw refusal(response, revision, file);

  RemoteFile found{file, response.header("x-repo-commit"), etag_of(response), size_of(response)};
  if (!is_commit_hash(found.commit) || found.etag.empty()) {
    throw failure(fmt::format(
        "the answer for {} has no commit or ETag; check HF_ENDPOINT and any proxy", file));
  }
  return {found};
}

Listing HubClient::list(const std::string& revision) {
  std::string body;
  const auto append = [&](uint64_t /*position*/, std::span<const std::byte> piece) {
    if (body.size() + piece.size() > max_listing_bytes)
      throw NetworkError("the answer is too long");
    body.append(reinterpret_cast<const char*>(piece.data()), piece.size());
  };
  const HttpResponse response = ask([&] {
    body.clear();
    return http_.get(fmt::format("{}/revision/{}", api_, url_encode(revision)), 0, append);
  });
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
  // The fault may lie in what an earlier run left, so the second attempt starts from nothing.
  for (int attempt = 0; attempt < 2; attempt++) {
    download_resuming(file, partial, on_progress);
    if (matches_etag(partial, file.etag)) return;
    if (::unlink(partial.c_str()) != 0) throw errno_error(partial, "remove");
  }
  throw failure(
      fmt::format("{} was downloaded twice, and does not match its checksum, {}; check HF_ENDPOINT "
                  "and any proxy",
                  file.name, file.etag));
}

void HubClient::download_resuming(const RemoteFile& file, const fs::path& partial,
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
    const HttpResponse response =
        send_until_settled([&] { return http_.get(url_of(file.commit, file.name), done, append); });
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
  const char* advice = "set HF_TOKEN to an access token";
  if (settings_.hides_token)
    advice = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that a token is sent";
  if (!settings_.http.bearer_token.empty())
    advice = "check that the token (HF_TOKEN, or the saved login) has access";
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
