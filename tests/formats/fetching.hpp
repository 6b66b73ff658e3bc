// A mock Hub with one small model, and an empty cache for it.
#pragma once

#include "mock_hub.hpp"
#include "support.hpp"

namespace snell {

inline void set(const char* name, const std::string& value) { ::setenv(name, value.c_str(), 1); }

class FetchModel : public FolderTest {
 protected:
  FetchModel() {
    for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_TOKEN",
                             "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE",
                             "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
      ::unsetenv(name);
    }
    set("no_proxy", "*");
    set("HF_HOME", folder_);
    set("HF_ENDPOINT", hub_.endpoint() + "/");
    for (int i = 0; weights_.size() < 300'000; ++i) weights_ += std::to_string(i);
    hub_.files = {{"config.json", "config"},
                  {"tokenizer.json", "tokenizer"},
                  {"chat_template.jinja", "template"},
                  {"model.safetensors", weights_}};
  }

  static fs::path fetch() { return fetch_model("acme/tiny", ModelFiles::All); }
  static std::string fetch_weights() { return read_text_file(fetch() / "model.safetensors"); }

  fs::path partial_weights() const {
    return repository_ / "blobs" / (MockHub::etag(weights_) + ".snell.incomplete");
  }

  /// The range that each request for weights asked for.
  std::vector<std::string> take_ranges() {
    std::vector<std::string> ranges;
    for (const auto& request : hub_.take_requests()) {
      if (request.to_content_server) ranges.push_back(request.range);
    }
    return ranges;
  }

  MockHub hub_;
  std::string weights_;
  const std::string page_ = hub_.endpoint() + "/acme/tiny";
  const fs::path repository_ = folder_ / "hub/models--acme--tiny";
};

}  // namespace snell
