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
  HttpOptions http;

  static HubSettings from_environment();
};

}  // namespace snell
