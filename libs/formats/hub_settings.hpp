// The environment variables that Hugging Face's own tools read, with the same precedence, so that
// one login and one cache serve both.
#pragma once

#include <filesystem>
#include <string>

#include "http.hpp"

namespace snell {

struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;  ///< Without a trailing slash.
  bool offline = false;
  bool hides_token = false;  ///< HF_HUB_DISABLE_IMPLICIT_TOKEN is set, so `http` has none.
  /// How long the Hub may stay silent when asked whether a cached model is up to date.
  std::chrono::seconds check_timeout{};
  HttpOptions http;

  static HubSettings from_environment();
};

}  // namespace snell
