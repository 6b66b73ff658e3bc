// The steps around a tokenizer's model, each made from its entry in tokenizer.json.
//
// Each function throws Error for a type that it does not know.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "tokenizer/pipeline.hpp"

namespace snell::text {

Rewrite make_normalizer(const nlohmann::json& entry);
PreTokenizer make_pre_tokenizer(const nlohmann::json& entry);
Layouts make_post_processor(const nlohmann::json& entry);
Decoder make_decoder(const nlohmann::json& entry);
Truncation make_truncation(const nlohmann::json& entry);
Padding make_padding(const nlohmann::json& entry);

/// A whole number from 0 to `limit`. The error calls it `what`.
size_t read_count(const nlohmann::json& value, size_t limit, std::string_view what);

}  // namespace snell::text
