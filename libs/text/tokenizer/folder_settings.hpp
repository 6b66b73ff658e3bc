// What the other files of a model's folder change about its tokenizer.json.
//
// transformers' AutoTokenizer reads tokenizer_config.json, and in older folders also
// special_tokens_map.json and added_tokens.json. They can add tokens, and they say where a space is
// put before the text.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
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

/// The settings that tokenizer.json has no place for.
struct FolderChoices {
  bool splits_special_tokens = false;  // in a text, like any other text
  bool gives_types = true;             // or else every token's type is 0
  std::optional<bool> cuts_on_left;
};

/// Changes the `stages` and the `added` tokens that were read from the folder's tokenizer.json.
FolderChoices apply_folder_settings(const std::filesystem::path& folder, nlohmann::json& stages,
                                    std::vector<AddedEntry>& added);

}  // namespace snell::text
