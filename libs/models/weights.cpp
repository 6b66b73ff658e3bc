#include "weights.hpp"

#include <fmt/core.h>

#include <functional>

namespace snell::models {
namespace {

using Sizes = std::vector<int64_t>;

void for_each_tensor(const Config& config,
                     const std::function<void(const std::string&, const Sizes&)>& visit) {
  const auto linear = [&](const std::string& name, int64_t out, int64_t in, bool has_bias) {
    visit(name + ".weight", {out, in});
    if (has_bias) visit(name + ".bias", {out});
  };
  const int64_t width = config.width;
  const int64_t query_width = config.heads * config.head_dim;
  const int64_t kv_width = config.kv_heads * config.head_dim;
  visit(embedding_name, {config.vocabulary, width});
  for (int64_t index = 0; index < config.layers; index++) {
    const std::string layer = fmt::format("model.layers.{}.", index);
    visit(layer + "input_layernorm.weight", {width});
    linear(layer + "self_attn.q_proj", query_width, width, config.attention_bias);
    linear(layer + "self_attn.k_proj", kv_width, width, config.attention_bias);
    linear(layer + "self_attn.v_proj", kv_width, width, config.attention_bias);
    linear(layer + "self_attn.o_proj", width, query_width, config.attention_bias);
    visit(layer + "post_attention_layernorm.weight", {width});
    linear(layer + "mlp.gate_proj", config.mlp_width, width, config.mlp_bias);
    linear(layer + "mlp.up_proj", config.mlp_width, width, config.mlp_bias);
    linear(layer + "mlp.down_proj", width, config.mlp_width, config.mlp_bias);
  }
  visit("model.norm.weight", {width});
  if (!config.tied_embeddings) visit(head_name(config), {config.vocabulary, width});
}

StoredWeight find_tensor(const Checkpoint& checkpoint, const Config& config, std::string name,
                         const Sizes& shape) {
  // safetensors keeps one name of a tied pair, and it may be either.
  if (name == head_name(config) && !contains_weight(checkpoint, name) &&
      contains_weight(checkpoint, "lm_head.weight")) {
    name = "lm_head.weight";
  }
  if (shape.size() == 2) return find_weight(checkpoint, name, shape);
  const StoredTensor tensor = checkpoint.get(name, shape);
  if (!is_float(tensor.dtype)) {
    throw Error(fmt::format("{}: tensor '{}' has dtype {}, but weights must be floats",
                            tensor.file.string(), name, name_of(tensor.dtype)));
  }
  return {.values = tensor};
}

std::vector<double> doubles_of(const StoredTensor& tensor) {
  const Buffer aligned(tensor.dtype, tensor.shape);
  aligned.write(tensor.bytes.data(), tensor.bytes.size());
  return aligned.to_doubles();
}

}  // namespace

WeightSource::WeightSource(const Config& config, const std::optional<Checkpoint>& checkpoint)
    : layers_(config.layers) {
  for_each_tensor(config, [&](const std::string& name, const Sizes& shape) {
    Entry& entry = entries_[name];
    entry.shape = shape;
    if (checkpoint) entry.stored = find_tensor(*checkpoint, config, name, shape);
    if (name == head_name(config)) entry.role = Role::Head;
    if (name.ends_with("v_proj.weight")) entry.role = Role::Value;
    if (name.ends_with("down_proj.weight")) entry.role = Role::Down;
    constexpr std::string_view layers = "model.layers.";
    if (name.starts_with(layers)) entry.layer = std::stol(name.substr(layers.size()));
  });
}

std::optional<DType> WeightSource::dtype() const {
  const std::optional<StoredWeight>& embedding = entries_.at(embedding_name).stored;
  return embedding ? embedding->dtype() : std::nullopt;
}

double WeightSource::bytes_needed(const WeightFormat& format, const Device& device) const {
  const MatrixMaker maker(format.dtype, device);
  double total = 0;
  for (const auto& [name, entry] : entries_) {
    const auto& [shape, stored, role, layer] = entry;
    const Quantization wanted = format_for(format.quantization, role, layer, layers_);
    total += shape.size() == 1 ? static_cast<double>(shape[0] * size_of(format.dtype))
             : stored          ? maker.bytes_needed(std::span(&*stored, 1), wanted)
                               : maker.bytes_needed(shape, wanted);
  }
  return total;
}

Weights WeightSource::load(const WeightFormat& format, const Device& device) const {
  MatrixMaker maker(format.dtype, device);
  Weights weights;
  for (const auto& [name, entry] : entries_) {
    const auto& [shape, stored, role, layer] = entry;
    if (shape.size() == 2) {
      const Quantization wanted = format_for(format.quantization, role, layer, layers_);
      weights[name] = stored ? maker.load({&*stored, 1}, wanted) : maker.random(shape, wanted);
      continue;
    }
    // Norms and biases are too small to be worth a program.
    const double made_up = name.ends_with(".bias") ? 0.01 : 1.0;
    const auto values = stored ? doubles_of(stored->values) : std::vector(shape[0], made_up);
    weights[name] = Weight(Buffer::from_doubles(format.dtype, shape, values).to(device));
  }
  return weights;
}

double bytes_read_per_token(const Weights& weights, const Config& config) {
  double total = 0;
  for (const auto& [name, weight] : weights) {
    const double bytes = weight.bytes();
    const bool one_row = name == embedding_name && !config.tied_embeddings;
    total += one_row ? bytes / config.vocabulary : bytes;
  }
  return total;
}

}  // namespace snell::models
