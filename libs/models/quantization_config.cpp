#include "quantization_config.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "formats/json.hpp"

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
    throw refusal(key, fmt::format("which is not supported (supported: {})", list));
  }

  /// For a setting that has no supported use.
  void require_off(const std::string& key) const {
    const Json& value = (*this)[key];
    if (!value.empty() && value != false) throw refusal(key, "which is not supported");
  }

  /// None for -1, which means a whole axis.
  std::optional<int64_t> size(const std::string& key, std::optional<int64_t> fallback = {}) const {
    const Json& value = (*this)[key];
    if (value.is_null()) return fallback;
    if (value == -1) return std::nullopt;
    if (!is_size(value)) throw refusal(key, "but must be -1 or a whole number above 0");
    return value.get<int64_t>();
  }

  /// [rows, columns], or "ROWSxCOLUMNS" in older files.
  ScaleTile tile(const std::string& key) const {
    Json value = (*this)[key];
    constexpr size_t longest = 24;
    if (value.is_string() && value.get<std::string>().size() <= longest) {
      std::string text = value;
      std::ranges::replace(text, 'x', ',');
      value = Json::parse("[" + text + "]", nullptr, /*allow_exceptions=*/false);
    }
    if (!value.is_array() || value.size() != 2 || !is_size(value[0]) || !is_size(value[1]))
      throw refusal(key, "but must be two whole numbers above 0");
    return {value[0].get<int64_t>(), value[1].get<int64_t>()};
  }

  Error refusal(const std::string& key, std::string_view reason) const {
    constexpr size_t longest = 100;
    const Json& value = (*this)[key];
    return Error(fmt::format(
        "{}: {}.{} is {}, {}", file_.string(), path_, key,
        value.is_null() ? "missing" : value.dump(-1, ' ', true).substr(0, longest), reason));
  }

 private:
  static bool is_size(const Json& value) {
    return value.is_number_integer() && value >= 1 && value <= INT32_MAX;
  }

  const Json& values_;
  std::string path_;
  const std::filesystem::path& file_;
};

/// Each matrix is compared with every scheme, so there must be few.
void add_scheme(const Section& top, const IntegerScheme& scheme, bool is_fp8,
                QuantizationConfig& config) {
  constexpr size_t most = 64;
  const auto same_tile = [&](const ScaleTile& tile) {
    return tile.rows == scheme.tile.rows && tile.columns == scheme.tile.columns;
  };
  const auto same = [&](const IntegerScheme& other) {
    return same_tile(other.tile) && other.bits == scheme.bits &&
           other.has_zeros == scheme.has_zeros && other.has_order == scheme.has_order;
  };
  if (is_fp8 && std::ranges::none_of(config.fp8_tiles, same_tile))
    config.fp8_tiles.push_back(scheme.tile);
  if (!is_fp8 && std::ranges::none_of(config.integers, same)) config.integers.push_back(scheme);
  if (config.integers.size() + config.fp8_tiles.size() > most)
    throw top.refusal("quant_method",
                      fmt::format("with more than the limit of {} different schemes", most));
}

ScaleTile compressed_tile(const Section& weights) {
  const Json& strategy = weights["strategy"];
  if (strategy == "block") return weights.tile("block_structure");
  if (strategy == "channel") return {.rows = 1};
  if (strategy == "tensor" || (strategy.is_null() && weights["group_size"].is_null())) return {};
  return {1, weights.size("group_size")};
}

QuantizationConfig read_compressed_tensors(const Section& top) {
  constexpr std::string_view formats = R"(["pack-quantized", "int-quantized", "float-quantized",
      "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
      "mixed-precision", null])";
  top.require("format", formats);
  top.require_off("transform_config");
  top.require_off("moe_sparsity_config");
  top.section("sparsity_config").require("format", R"(["dense", null])");
  QuantizationConfig config{.fp8_tiles = {}};
  const Section groups = top.section("config_groups");
  for (const auto& item : groups.all().items()) {
    const Section group = groups.section(item.key());
    group.require("format", formats);
    if (group["weights"].is_null()) continue;
    const Section weights = group.section("weights");
    weights.require("type", R"(["int", "float", null])");
    weights.require_off("sub_block_structure");
    const bool is_float = weights["type"] == "float";
    weights.require("num_bits", is_float ? "[4, 8, null]" : "[2, 3, 4, 8, null]");
    weights.require("symmetric", is_float ? "[true, null]" : "[true, false, null]");
    weights.require("actorder",
                    is_float ? R"(["weight", "static", false, null])"
                             : R"(["weight", "static", "group", "dynamic", true, false, null])");
    const auto bits = static_cast<int>(weights.size("num_bits").value_or(8));
    if (is_float && bits == 4) {
      weights.require("group_size", "[16, 32]");
      continue;
    }
    weights.require("strategy", R"(["tensor", "channel", "group", "block", null])");
    const Json& order = weights["actorder"];
    const bool has_order = order == "group" || order == "dynamic" || order == true;
    add_scheme(top, {bits, compressed_tile(weights), weights["symmetric"] == false, has_order},
               is_float, config);
    if (is_float && weights["scale_dtype"] == "torch.uint8") config.has_byte_scales = true;
  }
  return config;
}

QuantizationConfig read_awq(const Section& top) {
  for (const char* key : {"version", "format", "checkpoint_format"})
    top.require(key, R"(["gemm", "GEMM", null])");
  if (top["backend"] == "llm-awq") throw top.refusal("backend", "which is not supported");
  top.require("bits", "[4, null]");
  top.require("zero_point", "[true, null]");
  top.require("pack_dtype", R"(["int32", null])");
  top.require_off("adapter");
  return {QuantizationConfig::Packing::Awq, {{4, {1, top.size("group_size", 128)}, true}}};
}

/// `usual` has what `section` leaves out.
IntegerScheme gptq_scheme(const Section& section, const IntegerScheme& usual) {
  section.require("bits", usual.bits == 0 ? "[2, 3, 4, 8]" : "[2, 3, 4, 8, null]");
  section.require("pack_dtype", R"(["int32", null])");
  section.require("desc_act", "[true, false, null]");
  for (const char* key : {"is_marlin_format", "rotation", "adapter"}) section.require_off(key);
  return {static_cast<int>(section.size("bits").value_or(usual.bits)),
          {1, section.size("group_size", usual.tile.columns)},
          true,
          section["desc_act"].is_null() ? usual.has_order : section["desc_act"] == true};
}

QuantizationConfig read_gptq(const Section& top) {
  const char* key = top["checkpoint_format"].is_null() ? "format" : "checkpoint_format";
  top.require(key, R"(["gptq", "gptq_v2", null])");
  const bool is_v2 = top[key] == "gptq_v2";
  const std::string_view same_format = is_v2 ? R"(["gptq_v2", null])" : R"(["gptq", null])";
  top.require("format", same_format);
  using enum QuantizationConfig::Packing;
  const IntegerScheme usual = gptq_scheme(top, {.tile = {1, 128}});
  QuantizationConfig config{is_v2 ? GptqV2 : Gptq, {usual}};
  // GPTQModel's settings for some of the layers.
  const Section overrides = top.section("dynamic");
  for (const auto& item : overrides.all().items()) {
    if (item.key().starts_with("-:")) continue;  // Those layers stay floats.
    const Section own = overrides.section(item.key());
    for (const char* name : {"format", "checkpoint_format"}) own.require(name, same_format);
    add_scheme(top, gptq_scheme(own, usual), /*is_fp8=*/false, config);
  }
  return config;
}

void check_modelopt_layer(const Section& section) {
  section.require("quant_algo",
                  R"(["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"])");
  if (section["quant_algo"] == "FP8_PB_WO") section.require("group_size", "[128, null]");
}

void check_modelopt(const Section& top) {
  // With no algorithm for the weights, only the KV cache was quantised.
  if (top["quant_algo"].is_null() && !top["kv_cache_quant_algo"].is_null()) return;
  if (top["quant_algo"] != "MIXED_PRECISION") return check_modelopt_layer(top);
  const Section layers = top.section("quantized_layers");
  for (const auto& item : layers.all().items()) check_modelopt_layer(layers.section(item.key()));
}

}  // namespace

QuantizationConfig read_quantization_config(const Json& settings, const std::string& key,
                                            const std::filesystem::path& file) {
  const Section top(settings, key, file);
  const Json& method = top["quant_method"];
  // Only the newer versions of ModelOpt name their method.
  if (method == "modelopt" || (method.is_null() && settings.contains("quant_algo"))) {
    check_modelopt(top);
    return {};
  }
  top.require("quant_method",
              R"(["awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "modelopt"])");
  if (method == "awq") return read_awq(top);
  if (method == "gptq") return read_gptq(top);
  if (method == "compressed-tensors") return read_compressed_tensors(top);
  if (method != "fp8") return {};
  top.require("expert_dtype", R"(["fp8", null])");
  QuantizationConfig config{.has_byte_scales = top["scale_fmt"] == "ue8m0"};
  if (!top["weight_block_size"].is_null()) config.fp8_tiles = {top.tile("weight_block_size")};
  return config;
}

QuantizationConfig read_quantization_config(const std::filesystem::path& folder) {
  const std::pair<const char*, std::string> places[] = {{"config.json", "quantization_config"},
                                                        {"hf_quant_config.json", "quantization"}};
  for (const auto& [name, key] : places) {
    const std::filesystem::path file = folder / name;
    if (!exists(file)) continue;
    const Json values = read_json_file(file);
    const Section outer(values, "the file", file);
    const Json& settings = outer[key].is_null() ? outer.section("text_config")[key] : outer[key];
    if (!settings.is_null()) return read_quantization_config(settings, key, file);
  }
  return {};
}

}  // namespace snell::models
