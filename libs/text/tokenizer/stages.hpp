// The steps around a tokenizer's model, each made from its entry in tokenizer.json.
//
// A normalizer rewrites text, a pre-tokenizer cuts it into words, a post-processor puts special
// tokens around the ids, and a decoder turns a token back into bytes. Each `make_` function throws
// Error for a type that it does not know.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace snell::text {

using Normalizer = std::function<std::string(std::string_view text)>;
Normalizer make_normalizer(const nlohmann::json& entry);

/// Words are handed on one at a time, and are never empty.
using WordSink = std::function<void(std::string_view word)>;
using PreTokenizer = std::function<void(std::string_view text, const WordSink& emit)>;
PreTokenizer make_pre_tokenizer(const nlohmann::json& entry);

struct PostProcessor {
  std::vector<int32_t> before;
  std::vector<int32_t> after;
};
PostProcessor make_post_processor(const nlohmann::json& entry);

/// Empty if the file has no decoder.
using Decoder = std::function<std::string(std::string_view token)>;
Decoder make_decoder(const nlohmann::json& entry);

}  // namespace snell::text
