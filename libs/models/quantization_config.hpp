// Which quantised checkpoints can be read, by what their config.json says.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

namespace snell::models {

/// `config` is the value of "quantization_config" in `file`. Throws an Error that names any method
/// or setting whose weights find_weight() would not read rightly.
void check_quantization_config(const nlohmann::json& config, const std::filesystem::path& file);

}  // namespace snell::models
