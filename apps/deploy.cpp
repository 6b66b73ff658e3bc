// `snell deploy`: uploads a graph file to a server's store.
#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/file.hpp"
#include "formats/http.hpp"
#include "json.hpp"
#include "model.hpp"

namespace snell::cli {
namespace {

size_t send_piece(char* to, size_t, size_t room, std::string_view* rest) {
  const size_t count = rest->copy(to, room);
  rest->remove_prefix(count);
  return count;
}

size_t keep_piece(const char* from, size_t, size_t count, std::string* reply) {
  constexpr size_t longest_reply = 1 << 20;
  return reply->append(from, count).size() > longest_reply ? 0 : count;
}

/// Returns the status and the reply. A redirect is not followed, so the key goes nowhere else.
std::pair<long, std::string> put(const std::string& url, const std::string& key,
                                 std::string_view content) {
  const std::shared_ptr<CURL> owner(curl_easy_init(), curl_easy_cleanup);
  CURL* curl = owner.get();
  std::string reply;
  char reason[CURL_ERROR_SIZE] = {};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
  curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(content.size()));
  curl_easy_setopt(curl, CURLOPT_READFUNCTION, send_piece);
  curl_easy_setopt(curl, CURLOPT_READDATA, &content);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, keep_piece);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, reason);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 30L);
  curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
  if (!key.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, key.c_str());
  }
  const CURLcode code = curl_easy_perform(curl);
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  // A server that refuses an upload may hang up before all of it has been sent.
  if (code != CURLE_OK && status < 400)
    throw Error(
        fmt::format("cannot upload to {}: {}", url, *reason ? reason : curl_easy_strerror(code)));
  return {status, reply};
}

}  // namespace

void deploy(const DeployArguments& arguments, bool json) {
  if (!arguments.url.starts_with("http://") && !arguments.url.starts_with("https://"))
    throw UsageError("--url must start with http:// or https://");
  if (std::ranges::any_of(arguments.api_key, [](unsigned char c) { return c < ' '; }))
    throw UsageError("the API key has a control character");
  const MappedFile file(arguments.graph);
  if (!is_snell_file(arguments.graph, "graph"))
    throw file_error(arguments.graph, "is not a graph file; a store takes no other kind");
  const std::string name = arguments.name.empty()
                               ? std::filesystem::path(arguments.graph).stem().string()
                               : arguments.name;
  const std::string server = arguments.url.substr(0, arguments.url.find_last_not_of('/') + 1);
  std::string url = fmt::format("{}/v2/repository/models/{}", server, url_encode(name));
  if (!arguments.batch.empty()) url += "?batch=" + url_encode(arguments.batch);

  StatusLine progress;
  progress.label("uploading and compiling");
  // SNELL_API_KEY may hold all of the server's keys.
  const std::string key = arguments.api_key.substr(0, arguments.api_key.find(','));
  const auto [status, text] = put(url, key, file.text());
  progress.clear();
  const auto reply = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto text_at = [&](const char* path) {
    const nlohmann::json::json_pointer place(path);
    return reply.contains(place) && reply[place].is_string() ? reply[place].get<std::string>() : "";
  };
  const std::string version = text_at("/versions/0");
  if (status != 200 || version.empty()) {
    const std::string reason = text_at("/error");
    throw Error(fmt::format("{} answered {}: {}", server, status,
                            reason.empty() ? "is it `snell serve --store`?" : reason));
  }
  const std::string endpoint = fmt::format("{}/v2/models/{}/infer", server, url_encode(name));
  if (json) return Json::object({{"name", name}, {"version", version}, {"url", endpoint}}).print();
  print_result(fmt::format("{}, version {}: {}\n", name, version, endpoint));
}

}  // namespace snell::cli
