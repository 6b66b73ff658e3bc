#include "hub_settings.hpp"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <initializer_list>

#include "snell/formats.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;
using Names = std::initializer_list<const char*>;

/// The first of the variables that is set and not empty.
std::string variable(Names names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

bool flag_variable(Names names) {
  const std::string value = variable(names);
  const auto is_value = [&](const char* word) { return ::strcasecmp(word, value.c_str()) == 0; };
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"}, is_value);
}

std::chrono::seconds seconds_variable(const char* name, long fallback) {
  constexpr long most = 65535;  // libcurl's limit.
  const long seconds = std::strtol(variable({name}).c_str(), nullptr, 10);
  return std::chrono::seconds(seconds > 0 ? std::min(seconds, most) : fallback);
}

std::string home_folder() {
  if (std::string home = variable({"HOME"}); !home.empty()) return home;
  const passwd* user = ::getpwuid(::getuid());
  return user != nullptr ? user->pw_dir : ".";
}

// A variable from a service file or a Dockerfile has met no shell to expand its "~".
fs::path path_variable(Names names, const fs::path& fallback) {
  const std::string path = variable(names, fallback);
  return path == "~" || path.starts_with("~/") ? home_folder() + path.substr(1) : path;
}

std::string find_token(const fs::path& hf_home) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = path_variable({"HF_TOKEN_PATH"}, hf_home / "token");
  // In a shared cache the token may be someone else's; public models need none.
  if (token.empty() && ::access(file.c_str(), R_OK) == 0) token = read_text_file(file);
  // A line break would start another header.
  std::erase_if(token, [](char c) { return c == '\r' || c == '\n'; });
  return std::string(trim(token));
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path caches = path_variable({"XDG_CACHE_HOME"}, "~/.cache");
  const fs::path hf_home = path_variable({"HF_HOME"}, caches / "huggingface");
  const bool hides_token = flag_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"});
  return {
      .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hf_home / "hub"),
      .endpoint = std::string(trim(variable({"HF_ENDPOINT"}, "https://huggingface.co"), "/ ")),
      .offline = flag_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .hides_token = hides_token,
      .check_timeout = seconds_variable("HF_HUB_ETAG_TIMEOUT", 10),
      .http =
          {
              .bearer_token = hides_token ? "" : find_token(hf_home),
              .certificate_file =
                  variable({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}),
              .certificate_folder = variable({"SSL_CERT_DIR"}),
              .timeout = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", 30),
          },
  };
}

}  // namespace snell
