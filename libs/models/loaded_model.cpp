#include "loaded_model.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "decoder.hpp"
#include "snell/distributed.hpp"

namespace snell::models {
namespace {

int64_t choose_context(std::optional<int64_t> wanted, const Config& config, DType dtype,
                       double weight_bytes, const Device& device,
                       const distributed::Shards* shards) {
  constexpr int64_t longest_default = 8192;
  constexpr int64_t shortest_default = 256;
  // The rest is for intermediates and kernels, and for shards of unequal sizes.
  const double usable_share = shards ? 0.75 : 0.9;
  const auto free =
      shards ? shards->devices() * shards->memory() : static_cast<double>(device.free_bytes());
  const auto needed = [&](int64_t context) {
    return weight_bytes + context * cache_bytes_per_token(config, dtype);
  };
  int64_t context = wanted.value_or(std::min(config.max_positions, longest_default));
  if (context < 1 || context > INT32_MAX) {
    throw Error(fmt::format("the context is {}, but must be from 1 to {}", context, INT32_MAX));
  }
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

}  // namespace

Origin::Origin(std::filesystem::path path) : path_(std::move(path)) {
  if (!std::filesystem::is_directory(path_)) gguf_.emplace(path_);
}

std::optional<Tokenizer> Origin::tokenizer() const {
  if (gguf_ && gguf_->contains("tokenizer.ggml.tokens")) return Tokenizer(*gguf_);
  const std::filesystem::path file = path_ / "tokenizer.json";
  return std::filesystem::exists(file) ? std::optional(Tokenizer(file)) : std::nullopt;
}

std::optional<ChatTemplate> Origin::chat_template() const {
  return gguf_ ? ChatTemplate::load(*gguf_) : ChatTemplate::load(path_);
}

Error Origin::error(std::string_view cause) const {
  return Error(fmt::format("{}: {}", path_.string(), cause));
}

LoadedModel load(std::string_view model, const ModelOptions& options) {
  distributed::Shards* const shards = options.shards.get();
  const Device device = shards ? shards->device() : options.device ? *options.device : Device();
  // The configuration comes first, so that a model that is refused is not downloaded.
  Origin origin(fetch_model(model, ModelFiles::Config, options.on_download));
  if (!options.random_weights && origin.is_folder()) {
    origin.config();
    origin = Origin(fetch_model(model, ModelFiles::All, options.on_download));
  }
  Config config = origin.config();
  std::optional<Checkpoint> checkpoint;
  if (!options.random_weights) checkpoint = origin.checkpoint();
  if (checkpoint && has_own_head(config, *checkpoint)) config.tied_embeddings = false;
  std::optional<Tokenizer> tokenizer = origin.tokenizer();

  const WeightSource source(config, checkpoint);
  if (options.quantize != Quantization::None && checkpoint && !source.dtype()) {
    throw origin.error(fmt::format("is quantised already, so it cannot be quantised to {}",
                                   name_of(options.quantize)));
  }
  const DType dtype = options.dtype.value_or(source.dtype().value_or(config.dtype));
  if (dtype != DType::F32 && dtype != DType::F16 && dtype != DType::BF16) {
    throw Error(fmt::format("a model runs in f32, f16 or bf16, not in {}", name_of(dtype)));
  }
  const WeightFormat format{dtype, options.quantize, options.target.value_or(device).is_cpu()};
  const double weight_bytes = source.bytes_needed(format, device, shards);
  const int64_t context =
      choose_context(options.context, config, dtype, weight_bytes, device, shards);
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
           .steering = options.steering}};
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
