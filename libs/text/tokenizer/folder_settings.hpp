// What the other files of a model's folder change about its tokenizer.json.
//
// transformers' AutoTokenizer reads tokenizer_config.json, and in older folders also
// special_tokens_map.json and added_tokens.json. They can add tokens, and they say where a space is
// put before the text.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "tokenizer/added_tokens.hpp"

namespace snell::text {

struct AddedEntry {
  std::string content;
  AddedToken token;
  bool is_special;
  bool is_normalized;
};

/// Changes the `stages` and the `added` tokens that were read from the folder's tokenizer.json.
/// Returns whether special tokens in a text are to be split like any other text.
bool apply_folder_settings(const std::filesystem::path& folder, nlohmann::json& stages,
                           std::vector<AddedEntry>& added);

}  // namespace snell::text
