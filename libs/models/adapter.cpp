#include "adapter.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "formats/json.hpp"
#include "text/tokenizer/pattern.hpp"

namespace snell::models {
namespace {

namespace fs = std::filesystem;
using OrderedJson = nlohmann::ordered_json;  // Of several patterns, the first that matches counts.

constexpr const char* adapter_config_name = "adapter_config.json";

/// The settings that are applied here, and those that only matter in training or only repeat what
/// the tensors show. Any other must be off.
constexpr std::string_view known_adapter_settings[] = {
    "alpha_pattern",       "auto_mapping",      "base_model_name_or_path", "bias",
    "ensure_weight_tying", "eva_config",        "exclude_modules",         "fan_in_fan_out",
    "inference_mode",      "init_lora_weights", "layers_pattern",          "layers_to_transform",
    "lora_alpha",          "lora_dropout",      "megatron_core",           "modules_to_save",
    "peft_type",           "peft_version",      "qalora_group_size",       "r",
    "rank_pattern",        "revision",          "runtime_config",          "target_modules",
    "task_type",           "use_rslora"};

/// What may follow a module's name in a tensor's, and what that counts as. When PEFT saves a
/// resized embedding, it adds copies that it never reads back; those count as nothing.
constexpr std::pair<std::string_view, std::string_view> adapter_tensor_kinds[] = {
    {".lora_A.weight", "a"},
    {".lora_B.weight", "b"},
    {".lora_embedding_A", "embedding a"},
    {".lora_embedding_B", "embedding b"},
    {".original_module.weight", ""},
    {".modules_to_save.weight", ""},
    {".base_layer.weight", "weight"},
    {".base_layer.bias", "bias"},
    {".weight", "weight"},
    {".bias", "bias"}};

bool is_switched_off(const OrderedJson& value) { return value.empty() || value == false; }

bool matches_whole(const text::Pattern& pattern, const std::string& name) {
  bool found = false;
  pattern.partition(name, [&](std::string_view, bool is_match) { found = found || is_match; });
  return found;
}

Checkpoint open_adapter_weights(const fs::path& folder) {
  const fs::path file = folder / "adapter_model.safetensors";
  if (const fs::path pickled = folder / "adapter_model.bin";
      !fs::exists(file) && fs::exists(pickled)) {
    throw Error(
        fmt::format("{}: Snell does not read pickled weights; load the adapter in PEFT and call "
                    "save_pretrained() to convert them to safetensors",
                    pickled.string()));
  }
  Checkpoint tensors(file);
  if (tensors.names().empty()) throw Error(fmt::format("{}: has no tensors", file.string()));
  return tensors;
}

}  // namespace

/// adapter_config.json, with PEFT's defaults.
class Adapter::Options {
 public:
  explicit Options(const fs::path& folder)
      : file_(folder / adapter_config_name), values_(read_json_file<OrderedJson>(file_)) {
    if (!values_.is_object()) throw error("is not an object");
    require_one_of("peft_type", {"LORA"});
    require_one_of("task_type", {"CAUSAL_LM", nullptr});
    // The others, such as PiSSA and OLoRA, also change the model's own weights.
    require_one_of("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal", nullptr});
    for (const auto& item : values_.items()) {
      if (std::ranges::count(known_adapter_settings, item.key()) > 0) continue;
      if (!is_switched_off(item.value())) throw refusal(item.key(), "which is not supported");
    }
    ranks_ = read_patterns("rank_pattern");
    alphas_ = read_patterns("alpha_pattern");
  }

  Error error(std::string_view cause) const {
    return Error(fmt::format("{}: {}", file_.string(), cause));
  }

  bool flag(const std::string& key) const { return !is_switched_off(get(key)); }

  std::string text(const std::string& key) const {
    if (get(key).is_null()) return "";
    if (!get(key).is_string()) throw refusal(key, "but must be a string");
    return get(key);
  }

  int64_t rank(const std::string& module) const {
    const double value = number_for(module, ranks_, "r");
    if (value >= 1 && value <= INT32_MAX && value == std::floor(value))
      return static_cast<int64_t>(value);
    throw error(fmt::format("r is {} for {}, but must be a whole number above 0", value, module));
  }

  double scale(const std::string& module) const {
    const auto divisor = static_cast<double>(rank(module));
    return number_for(module, alphas_, "lora_alpha") /
           (flag("use_rslora") ? std::sqrt(divisor) : divisor);
  }

  /// PEFT would leave out the tensors of a module that the settings do not select.
  void require_selected(const std::string& module, std::optional<int64_t> layer) const {
    const auto refuse = [&](const std::string& key) {
      return refusal(key, fmt::format("which leaves out {}, though it has tensors", module));
    };
    if (names("exclude_modules", module)) throw refuse("exclude_modules");
    if (!layer && flag("ensure_weight_tying")) return;
    const OrderedJson& targets = get("target_modules");
    if (!targets.is_null() && targets != "all-linear" && !names("target_modules", module))
      throw refuse("target_modules");
    const OrderedJson& layers = get("layers_to_transform");
    const auto is_in = [](const OrderedJson& list, const OrderedJson& value) {
      return std::find(list.begin(), list.end(), value) != list.end();
    };
    // A module that is listed by its whole name is selected in any layer.
    if (layer && !layers.empty() && !is_in(layers, *layer) && !is_in(targets, module))
      throw refuse("layers_to_transform");
  }

 private:
  using Patterns = std::vector<std::pair<text::Pattern, double>>;

  const OrderedJson& get(const std::string& key) const {
    static const OrderedJson absent;
    return values_.contains(key) ? values_.at(key) : absent;
  }

  Error refusal(const std::string& key, std::string_view reason) const {
    const std::string value = values_.contains(key) ? get(key).dump(-1, ' ', true) : "missing";
    return error(fmt::format("{} is {:.100}, {}", key, value, reason));
  }

  void require_one_of(const std::string& key, std::initializer_list<OrderedJson> allowed) const {
    if (std::find(allowed.begin(), allowed.end(), get(key)) != allowed.end()) return;
    throw refusal(key, "which is not supported");
  }

  text::Pattern compile(const std::string& key, const std::string& regex) const try {
    return text::Pattern::regex(fmt::format("^(?:{})$", regex));
  } catch (const Error& cause) {
    throw error(fmt::format("{}: {}", key, cause.what()));
  }

  double number(const std::string& key, const OrderedJson& value) const {
    if (value.is_number() && std::isfinite(value.get<double>())) return value;
    throw refusal(key, "where a finite number is needed");
  }

  /// Each key is a regex for the end of a module's name.
  Patterns read_patterns(const std::string& key) const {
    Patterns patterns;
    if (get(key).is_null()) return patterns;
    if (!get(key).is_object()) throw refusal(key, "but must be an object");
    for (const auto& item : get(key).items()) {
      patterns.emplace_back(compile(key, fmt::format(R"((?:.*\.)?(?:{}))", item.key())),
                            number(key, item.value()));
    }
    return patterns;
  }

  double number_for(const std::string& module, const Patterns& patterns,
                    const std::string& key) const {
    constexpr double usual = 8;  // both the rank and alpha
    for (const auto& [pattern, value] : patterns) {
      if (matches_whole(pattern, module)) return value;
    }
    return values_.contains(key) ? number(key, get(key)) : usual;
  }

  /// The setting is a regex for whole names, or a list of their last parts.
  bool names(const std::string& key, const std::string& module) const {
    const OrderedJson& value = get(key);
    if (value.is_string()) return matches_whole(compile(key, value), module);
    return std::any_of(value.begin(), value.end(), [&](const OrderedJson& end) {
      return end.is_string() && ("." + module).ends_with("." + end.get<std::string>());
    });
  }

  fs::path file_;
  OrderedJson values_;
  Patterns ranks_;
  Patterns alphas_;
};

bool Adapter::is_in(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(folder / adapter_config_name, ignored));
}

std::string Adapter::base_model(const fs::path& folder) {
  const Options options(folder);
  std::string name = options.text("base_model_name_or_path");
  if (name.empty()) {
    throw options.error("base_model_name_or_path is missing, so the adapter has no model");
  }
  std::error_code ignored;
  const std::string revision = options.text("revision");
  if (!revision.empty() && !fs::exists(name, ignored)) name += "@" + revision;
  return name;
}

Adapter::Adapter(const fs::path& folder)
    : options_(std::make_shared<Options>(folder)), tensors_(open_adapter_weights(folder)) {
  constexpr std::string_view prefix = "base_model.model.";
  for (const std::string& name : tensors_.names()) {
    const std::string rest = name.substr(name.starts_with(prefix) ? prefix.size() : 0);
    const auto kind = std::ranges::find_if(
        adapter_tensor_kinds, [&](const auto& each) { return rest.ends_with(each.first); });
    if (kind == std::end(adapter_tensor_kinds)) {
      modules_[rest]["unknown"] = name;
    } else if (!kind->second.empty()) {
      modules_[rest.substr(0, rest.size() - kind->first.size())][std::string(kind->second)] = name;
    }
  }
}

bool Adapter::keeps_tying() const { return options_->flag("ensure_weight_tying"); }

std::optional<std::string> Adapter::replacement(const std::string& module,
                                                const std::string& kind) const {
  if (!changes(module) || !modules_.at(module).contains(kind)) return std::nullopt;
  return modules_.at(module).at(kind);
}

std::optional<StoredLora> Adapter::lora(const std::string& module, std::optional<int64_t> layer,
                                        const std::vector<int64_t>& shape, bool is_embedding,
                                        std::set<std::string>& used) const {
  const std::optional<std::string> a = replacement(module, is_embedding ? "embedding a" : "a");
  const std::optional<std::string> b = replacement(module, is_embedding ? "embedding b" : "b");
  if (!a || !b) return std::nullopt;  // One without the other stays unused, and so is refused.
  options_->require_selected(module, layer);
  used.insert({*a, *b});
  const int64_t rank = options_->rank(module);
  return StoredLora{tensors_.get(*a, {rank, shape[is_embedding ? 0 : 1]}),
                    tensors_.get(*b, {shape[is_embedding ? 1 : 0], rank}), options_->scale(module)};
}

void Adapter::require_all_used(const std::set<std::string>& used) const {
  for (const auto& [module, names] : modules_) {
    for (const auto& [kind, name] : names) {
      if (used.contains(name)) continue;
      throw Error(fmt::format("{}: tensor '{}' cannot be applied to this model",
                              tensors_.get(name).file.string(), name));
    }
  }
}

}  // namespace snell::models
