#include "quantization_config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "snell/error.hpp"

namespace snell::models {
namespace {

using Json = nlohmann::json;

/// An object within the configuration. What is absent is null.
class Section {
 public:
  Section(const Json& values, std::string path, const std::filesystem::path& file)
      : values_(values), path_(std::move(path)), file_(file) {
    if (!values.is_object() && !values.is_null()) {
      throw Error(fmt::format("{}: {} is not an object", file.string(), path_));
    }
  }

  const Json& all() const { return values_; }
  const Json& operator[](const std::string& key) const {
    static const Json absent;
    return values_.contains(key) ? values_.at(key) : absent;
  }
  Section section(const std::string& key) const { return {(*this)[key], path_ + "." + key, file_}; }

  /// `choices` is a JSON list, with a null in it if the key may be absent.
  void require(const std::string& key, std::string_view choices) const {
    const Json allowed = Json::parse(choices);
    const Json& value = (*this)[key];
    if (std::find(allowed.begin(), allowed.end(), value) != allowed.end()) return;
    std::string list;
    for (const Json& choice : allowed) {
      if (!choice.is_null()) list += (list.empty() ? "" : ", ") + choice.dump();
    }
    constexpr size_t longest = 100;
    throw Error(fmt::format(
        "{}: {}.{} is {}, which is not supported (supported: {})", file_.string(), path_, key,
        value.is_null() ? "missing" : value.dump(-1, ' ', true).substr(0, longest), list));
  }

 private:
  const Json& values_;
  std::string path_;
  const std::filesystem::path& file_;
};

void check_compressed_tensors(const Section& config) {
  constexpr std::string_view formats = R"(["float-quantized", "naive-quantized",
      "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", null])";
  config.require("format", formats);
  config.require("transform_config", "[{}, null]");
  config.section("sparsity_config").require("format", R"(["dense", null])");
  const Section groups = config.section("config_groups");
  for (const auto& item : groups.all().items()) {
    const Section group = groups.section(item.key());
    group.require("format", formats);
    if (group["weights"].is_null()) continue;
    const Section weights = group.section("weights");
    weights.require("type", R"(["float"])");
    weights.require("num_bits", "[4, 8]");
    weights.require("symmetric", "[true, null]");
    weights.require("actorder", R"(["weight", "static", false, null])");
    weights.require("block_structure", R"([[128, 128], "128x128", null])");
    weights.require("group_size", weights["num_bits"] == 4 ? "[16, 32]" : "[128, -1, null]");
  }
}

}  // namespace

void check_quantization_config(const Json& config, const std::filesystem::path& file) {
  const Section top(config, "quantization_config", file);
  top.require("quant_method",
              R"(["fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt"])");
  const Json& method = top["quant_method"];
  if (method == "fp8") top.require("weight_block_size", "[[128, 128], null]");
  if (method == "compressed-tensors") check_compressed_tensors(top);
  if (method == "modelopt") {
    top.require("quant_algo",
                R"(["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"])");
    if (top["quant_algo"] == "FP8_PB_WO") top.require("group_size", "[128, null]");
  }
}

}  // namespace snell::models
