#include "loaded_model.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "decoder.hpp"
#include "formats/safetensors.hpp"
#include "settings.hpp"
#include "snell/distributed.hpp"
#include "state_pool.hpp"

namespace snell::models {
namespace {

namespace fs = std::filesystem;

int64_t choose_context(std::optional<int64_t> wanted, const Config& config, double token_bytes,
                       double weight_bytes, const Device& device,
                       const distributed::Shards* shards) {
  constexpr int64_t longest_default = 8192;
  constexpr int64_t shortest_default = 256;
  // The rest is for intermediates and kernels, and for shards of unequal sizes.
  const double usable_share = shards ? 0.75 : 0.9;
  const auto free =
      shards ? shards->devices() * shards->memory() : static_cast<double>(device.free_bytes());
  const auto needed = [&](int64_t context) { return weight_bytes + context * token_bytes; };
  int64_t context = wanted.value_or(std::min(config.max_positions, longest_default));
  if (context < 1 || context > INT32_MAX) {
    throw Error(fmt::format("the context is {}, but must be from 1 to {}", context, INT32_MAX));
  }
  check_context(config, context);
  // Halving keeps the size, and with it the tuned kernels, the same from one run to the next.
  while (!wanted && context / 2 >= shortest_default && needed(context) > usable_share * free) {
    context /= 2;
  }
  // What each of several devices needs depends on the split, whose search says so.
  if (needed(context) > free && !shards) {
    throw OutOfMemory(fmt::format(
        "out of memory on {}: {:.0f} bytes are needed ({:.0f} for the weights, the rest for a "
        "context of {} tokens), and {:.0f} are free",
        device.name(), needed(context), weight_bytes, context, free));
  }
  return context;
}

void warn(const ModelOptions& options, const std::string& warning) {
  if (options.on_warning) return options.on_warning(warning);
  fmt::print(stderr, "snell: {}\n", warning);
}

bool has_model_weights(const fs::path& folder) {
  return std::ranges::any_of(
      std::array{weights_file_name, index_file_name, "pytorch_model.bin",
                 "pytorch_model.bin.index.json"},
      [&](const char* name) { return exists(symlink_status(folder / name)); });
}

/// An adapter's folder may hold GGUF files too, which `fetch_model` would choose.
fs::path fetch_first(std::string_view model, ModelFiles files,
                     const std::function<void(const DownloadProgress&)>& on_download) {
  return !model.empty() && Adapter::is_in(model) ? model : fetch_model(model, files, on_download);
}

/// Whether `folder`, where `model` was found, has an adapter for the base model that it names. As
/// in transformers, only a local folder's own model takes that one's place: on the Hub, weights
/// beside an adapter often have it merged in.
bool needs_base_model(std::string_view model, const fs::path& folder, bool random_weights) {
  const bool has_own_model = folder == model && fs::exists(folder / "config.json") &&
                             (random_weights || has_model_weights(folder));
  return Adapter::is_in(folder) && !has_own_model;
}

std::string describe_unread(std::span<const std::string> names) {
  constexpr size_t most_named = 20;
  const std::span<const std::string> named = names.first(std::min(names.size(), most_named));
  return fmt::format(
      "the model that config.json describes does not use {} tensor{} of its checkpoint: {}{}",
      names.size(), names.size() == 1 ? "" : "s", fmt::join(named, ", "),
      named.size() < names.size() ? ", and others" : "");
}

/// Either may have tokens at the end that the other lacks.
void check_same_tokens(const Tokenizer& own, const LoadedModel& draft) {
  const size_t common = draft.tokenizer ? std::min(own.size(), draft.tokenizer->size()) : 0;
  for (int32_t id = 0; std::cmp_less(id, common); id++) {
    if (own.is_special(id) || draft.tokenizer->is_special(id)) continue;
    if (own.token_bytes(id) == draft.tokenizer->token_bytes(id)) continue;
    throw draft.origin.error(
        fmt::format("cannot draft for a model with another tokenizer: token {} differs", id));
  }
}

std::shared_ptr<LoadedModel> load_draft(const ModelOptions& options, const Device& device) {
  if (!options.draft) return nullptr;
  if (!options.speculation) throw Error("a draft model is of no use with speculation off");
  if (options.shards) throw Error("a model that is split among ranks takes no draft model");
  LoadedModel draft = load(*options.draft, {.device = device,
                                            .random_weights = options.random_weights,
                                            .on_download = options.on_download,
                                            .libraries = options.libraries,
                                            .int8_activations = options.int8_activations,
                                            .on_warning = options.on_warning,
                                            .speculation = false});
  draft.config.generation = {};
  return std::make_shared<LoadedModel>(std::move(draft));
}

}  // namespace

Origin::Origin(std::string_view model, const ModelOptions& options) {
  // The settings come first, so that a model that is refused is not downloaded.
  path_ = fetch_first(model, ModelFiles::Config, options.on_download);
  if (!fs::is_directory(path_)) {
    gguf_.emplace(path_);
    return;
  }
  if (!needs_base_model(model, path_, options.random_weights)) config();
  if (!options.random_weights && path_ != model)
    path_ = fetch_model(model, ModelFiles::All, options.on_download);
  if (Adapter::is_in(path_)) adapter_ = path_;
  if (needs_base_model(model, path_, options.random_weights)) find_base_model(options);
}

void Origin::find_base_model(const ModelOptions& options) {
  const std::string base = Adapter::base_model(path_);
  if (!options.random_weights) Adapter{path_};  // One that is refused costs no download.
  try {
    path_ = fetch_model(base, ModelFiles::Config, options.on_download);
    if (!fs::is_directory(path_)) throw error("an adapter cannot be applied to a GGUF file");
    if (Adapter::is_in(path_)) throw error("has an adapter too, and only one can be applied");
    config();
    if (!options.random_weights) path_ = fetch_model(base, ModelFiles::All, options.on_download);
  } catch (const Error& cause) {
    throw Error(fmt::format("{}: base_model_name_or_path: {}",
                            (*adapter_ / "adapter_config.json").string(), cause.what()));
  }
}

WeightSource Origin::weights(const ModelOptions& options) const {
  const Config settings = config();
  for (const std::string& warning : settings.warnings) warn(options, warning);
  if (options.random_weights) return {settings, std::nullopt};
  if (gguf_) return {settings, gguf_->tensors()};

  const std::string& named = settings.weights_file;
  if (named.empty() && fs::exists(path_ / weights_file_name) &&
      fs::exists(path_ / index_file_name)) {
    warn(options, error(fmt::format("{} is loaded, as in transformers, and not the shards of {}",
                                    weights_file_name, index_file_name))
                      .what());
  }
  if (adapter_ == path_) {
    warn(options,
         error("the adapter is applied on top of this folder's weights, as in transformers; "
               "if it is merged into them already, move adapter_config.json away")
             .what());
  }
  WeightSource source(settings, Checkpoint(named.empty() ? path_ : path_ / named),
                      adapter_ ? std::optional(Adapter(*adapter_)) : std::nullopt);
  if (!source.unread().empty()) warn(options, error(describe_unread(source.unread())).what());
  return source;
}

std::optional<Tokenizer> Origin::tokenizer() const {
  if (gguf_ && gguf_->contains("tokenizer.ggml.tokens")) return Tokenizer(*gguf_);
  if (gguf_ || !fs::exists(tokenizer_folder() / "tokenizer.json")) return std::nullopt;
  return Tokenizer(tokenizer_folder());
}

fs::path Origin::tokenizer_folder() const {
  return adapter_ && fs::exists(*adapter_ / "tokenizer.json") ? *adapter_ : path_;
}

void Origin::replace_chat_template(const std::optional<fs::path>& file) {
  if (!file) return;
  replacement_ = gguf_ ? ChatTemplate::from_file(*file, *gguf_)
                       : ChatTemplate::from_file(*file, tokenizer_folder());
}

std::optional<ChatTemplate> Origin::chat_template() const {
  if (replacement_) return replacement_;
  if (gguf_) return ChatTemplate::load(*gguf_);
  const auto own = adapter_ ? ChatTemplate::load(*adapter_, tokenizer_folder()) : std::nullopt;
  return own ? own : ChatTemplate::load(path_, tokenizer_folder());
}

std::optional<std::string> Origin::unlisted_eos() const {
  const fs::path path = tokenizer_folder() / "tokenizer_config.json";
  if (gguf_ || fs::exists(path_ / "generation_config.json") || !fs::exists(path))
    return std::nullopt;
  const Settings file = Settings::from_json(path);
  const std::string name = file.first_of({"eos_token.content", "eos_token"});
  return file.has(name) ? std::optional(file.text(name)) : std::nullopt;
}

Error Origin::error(std::string_view cause) const {
  return Error(fmt::format("{}: {}", path_.string(), cause));
}

LoadedModel load(std::string_view model, const ModelOptions& options) {
  distributed::Shards* const shards = options.shards.get();
  const Device device = shards ? shards->device() : options.device ? *options.device : Device();
  Origin origin(model, options);
  origin.replace_chat_template(options.chat_template);
  std::optional<Tokenizer> tokenizer = origin.tokenizer();
  const WeightSource source = origin.weights(options);
  Config config = source.config();
  config.fp8_activations = options.fp8_activations;
  if (const std::optional<std::string> eos = tokenizer ? origin.unlisted_eos() : std::nullopt) {
    const std::optional<int32_t> id = tokenizer->id_of(*eos);
    if (id && *id < config.vocabulary) config.generation.eos_ids.push_back(*id);
  }
  if (options.ignore_unsupported_settings) config.generation.refusals = {};
  if (options.quantize != Quantization::None && !options.random_weights && !source.dtype()) {
    throw origin.error(fmt::format("is quantised already, so it cannot be quantised to {}",
                                   name_of(options.quantize)));
  }
  const DType dtype = options.dtype.value_or(source.dtype().value_or(config.dtype));
  if (dtype != DType::F32 && dtype != DType::F16 && dtype != DType::BF16) {
    throw Error(fmt::format("a model runs in f32, f16 or bf16, not in {}", name_of(dtype)));
  }
  const DType cache_dtype = options.fp8_cache ? DType::E4M3 : dtype;
  const std::shared_ptr<LoadedModel> draft = load_draft(options, device);
  if (draft && (config.is_recurrent() || draft->config.is_recurrent()))
    throw origin.error("cannot have a draft model, since one of the two has recurrent layers");
  if (draft && tokenizer) check_same_tokens(*tokenizer, *draft);
  const WeightFormat format{dtype, options.quantize, options.target.value_or(device).is_cpu()};
  const double weight_bytes = source.bytes_needed(format, device, shards);
  const int64_t context = choose_context(
      options.context, config,
      cache_bytes_per_token(config, cache_dtype) + (draft ? draft->cache_bytes_per_token() : 0),
      weight_bytes + state_bytes(config) * StatePool::slots_for(1), device, shards);
  if (draft) draft->context = std::min(context, draft->config.max_positions);
  if (context > config.trained_positions && config.why_no_longer.empty()) {
    warn(options, fmt::format("the context of {} tokens is longer than the {} that the model was "
                              "trained for; past those, its answers may get much worse",
                              context, config.trained_positions));
  }
  const int activation_bits = options.int8_activations ? 8 : dtype == DType::F32 ? 0 : 16;
  return {origin,
          std::move(tokenizer),
          config,
          source.load(format, device, shards),
          dtype,
          context,
          {.device = device,
           .libraries = options.libraries,
           .activation_bits = activation_bits,
           .steering = options.steering},
          cache_dtype,
          // A recurrent state cannot take a draft back.
          options.speculation && !shards && !config.is_recurrent(),
          draft};
}

double LoadedModel::cache_bytes_per_token() const {
  return models::cache_bytes_per_token(config, cache_dtype) +
         (draft ? draft->cache_bytes_per_token() : 0);
}

void check_prompt(std::span<const int32_t> prompt, int64_t context, int64_t vocabulary) {
  if (prompt.empty()) throw Error("the prompt has no tokens");
  if (std::ssize(prompt) > context) {
    throw Error(fmt::format("the prompt has {} tokens, but the context holds only {}",
                            prompt.size(), context));
  }
  for (const int32_t id : prompt) {
    if (id < 0 || id >= vocabulary) {
      throw Error(fmt::format("the prompt has the token {}, but the model's vocabulary has only {}",
                              id, vocabulary));
    }
  }
}

}  // namespace snell::models

namespace snell {

Tokenizer load_tokenizer(std::string_view model,
                         const std::function<void(const DownloadProgress&)>& on_download) {
  std::filesystem::path path = models::fetch_first(model, ModelFiles::Tokenizer, on_download);
  if (models::needs_base_model(model, path, /*random_weights=*/false) &&
      !exists(path / "tokenizer.json"))
    path = fetch_model(models::Adapter::base_model(path), ModelFiles::Tokenizer, on_download);
  return is_directory(path) ? Tokenizer(path) : Tokenizer(Gguf(path));
}

}  // namespace snell
