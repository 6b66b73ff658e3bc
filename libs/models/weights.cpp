#include "weights.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace snell::models {
namespace {

using enum Part;
using Sizes = std::vector<int64_t>;

/// With a size of 0 in it, if the layer lacks this part.
Sizes shape_of(Part part, const Config& config, const LayerConfig& layer) {
  const int64_t width = config.width, heads = config.heads;
  const ExpertConfig& experts = config.experts;
  const auto [latent, middle, plain, rotated, value] = config.latent;
  const int64_t queries = heads * (latent > 0 ? plain + rotated : layer.head_dim);
  const int64_t keys = layer.cache_of ? 0 : layer.kv_heads * layer.head_dim;
  const int64_t input = config.layer_input_width, inputs = input * std::ssize(config.layers);
  if (part >= AfterDenseNorm && part <= AfterExpertsNorm && !layer.has_experts) return {0};
  if (part >= QueryKeyValue && part <= RecurrentOutput &&
      (part >= RecurrentInputsGate) != layer.is_recurrent)
    return {0};
  const RecurrenceConfig& recurrence = config.recurrence;
  const int64_t mixed = recurrence.value_heads * recurrence.value_features;
  const int64_t gates = config.gates_attention ? queries : 0;
  // clang-format off
  switch (part) {
    case Embedding: case Head:       return {config.vocabulary, width};
    case LayerEmbedding:             return {config.layer_input_vocabulary, inputs};
    case Positions:                  return {config.max_positions, width};
    case LayerInputs:                return {inputs, width};
    case LayerInputsNorm:            return {input};
    case QueryKeyValue:              return {queries + 2 * keys, width};
    case Query:                      return {middle > 0 ? 0 : queries + gates, width};
    case Key:                        return {keys, width};
    case Value:                      return {layer.values_are_keys ? 0 : keys, width};
    case QueryNorm:                  return {config.norms_all_heads ? queries : layer.head_dim};
    case KeyNorm:                    return {config.norms_all_heads ? keys : keys / layer.kv_heads};
    case QueryDown:                  return {middle, width};
    case QueryDownNorm:              return {middle};
    case QueryUp:                    return {queries, middle};
    case Latent:                     return {keys, width};
    case LatentNorm:                 return {latent};
    case KeyValueUp:                 return {heads * (plain + value), latent};
    case KeyUp:                      return {heads, latent, plain};
    case ValueUp:                    return {heads, value, latent};
    case Sinks:                      return {heads};
    case AttentionOutput:            return {width, latent > 0 ? heads * value : queries};
    case RecurrentInputsGate:        return {recurrence.channels() + mixed, width};
    case RecurrentInputs:            return {recurrence.channels(), width};
    case RecurrentGate:              return {mixed, width};
    case RateDecay:                  return {2 * recurrence.value_heads, width};
    case Rate: case Decay:           return {recurrence.value_heads, width};
    case DecayBias: case DecayScale: return {recurrence.value_heads};
    case Convolution:                return {recurrence.channels() * recurrence.taps};
    case RecurrentNorm:              return {recurrence.value_features};
    case RecurrentOutput:            return {width, mixed};
    case GateUp:                     return {2 * layer.mlp_width, width};
    case Gate: case Up:              return {layer.mlp_width, width};
    case Down:                       return {width, layer.mlp_width};
    case Router:                     return {experts.count, width};
    case ChoiceBias:
    case ExpertScales:               return {experts.count};
    case ExpertGateUp:               return {experts.count, 2 * experts.width, width};
    case ExpertGate: case ExpertUp:  return {experts.count, experts.width, width};
    case ExpertDown:                 return {experts.count, width, experts.width};
    case SharedGate: case SharedUp:  return {experts.shared_width, width};
    case SharedDown:                 return {width, experts.shared_width};
    case InputGate:                  return {input, width};
    case InputUp:                    return {width, input};
    case AfterInputNorm:             return {input > 0 ? width : 0};
    case LayerScale:                 return {1};
    default:                         return {width};
  }
  // clang-format on
}

/// A bias has a number for each result, and for each expert.
Sizes shape_of_bias(const Sizes& shape) {
  return shape.size() == 1 ? shape : Sizes(shape.begin(), shape.end() - 1);
}

/// A few vectors are stored with more axes: `rank` of them, which depends on the kind of file.
Sizes stored_shape(const Module& vector, const Config& config, size_t rank) {
  const int64_t length = vector.shape[0], taps = config.recurrence.taps;
  if (vector.part == Convolution)
    return rank == 3 ? Sizes{length / taps, 1, taps} : Sizes{length / taps, taps};
  return vector.part == SharedShare && rank == 2 ? Sizes{1, length} : vector.shape;
}

/// Each element of a vector, in a model with random weights.
double made_up_element(Part part, const Storage& storage) {
  if (part == Convolution) return 0.5;
  if (part == DecayScale) return storage.decay_scales_are_logs ? -4 : -0.02;
  return storage.norms_lack_one && part != RecurrentNorm ? 0 : 1;
}

/// The first of a name's forms that `is_present`, else the name itself.
std::string first_form(const Storage& storage, const std::string& name, const auto& is_present) {
  if (is_present(name)) return name;
  for (const auto& [prefix, replacement] : storage.prefixes) {
    if (!name.starts_with(prefix)) continue;
    std::string form = replacement + name.substr(prefix.size());
    if (is_present(form)) return form;
  }
  return name;
}

std::string present_form(const Checkpoint& checkpoint, const Storage& storage,
                         const std::string& name) {
  return first_form(storage, name, [&](const std::string& form) {
    return checkpoint.contains(form) || contains_weight(checkpoint, form + ".weight");
  });
}

std::string present_form(const Adapter& adapter, const Storage& storage, const std::string& name) {
  return first_form(storage, name, [&](const std::string& form) { return adapter.changes(form); });
}

bool holds(const Checkpoint& checkpoint, const Storage& storage, Part part) {
  return contains_weight(checkpoint,
                         present_form(checkpoint, storage, storage.names.at(part)) + ".weight");
}

/// Tables that older checkpoints hold though they follow from the settings, heads that predict
/// further tokens, and what a multimodal model has for images and sound.
bool is_expected_unread(const std::string& name) {
  if (name.starts_with("mtp.")) return true;
  for (const char* end : {"rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"}) {
    if (name.ends_with(end)) return true;
  }
  constexpr std::array others = {"vision_tower.",   "multi_modal_projector.", "embed_vision.",
                                 "audio_tower.",    "embed_audio.",           ".visual.",
                                 "vision_embedder."};
  return std::ranges::any_of(others,
                             [&](const char* part) { return name.find(part) != name.npos; });
}

Buffer scaled_floats(const StoredTensor& tensor, double scale, const Device& device) {
  std::vector<double> values = read_vector(tensor, "lora");
  for (double& value : values) value *= scale;
  return Buffer::from_doubles(DType::F32, tensor.shape, values).to(device);
}

const StoredTensor& require_floats(const StoredTensor& tensor, std::string_view name) {
  if (is_float(tensor.dtype) && size_of(tensor.dtype) > 1) return tensor;
  const bool has_blocks = tensor.blocks != Quantization::None;
  throw Error(fmt::format("{}: tensor '{}' has dtype {}, but must be floats of 16 bits or more",
                          tensor.file.string(), name,
                          has_blocks ? name_of(tensor.blocks) : name_of(tensor.dtype)));
}

}  // namespace

std::string Module::name(const Storage& storage, int64_t expert) const {
  return fmt::format(fmt::runtime(storage.names.at(part)), layer, expert);
}

void fit_expert_names(const Checkpoint& checkpoint, Config& config) {
  Storage& storage = config.storage;
  const auto layer = std::ranges::find(config.layers, true, &LayerConfig::has_experts);
  if (layer == config.layers.end() || storage.stacked_experts.empty()) return;
  const std::string name = fmt::format(fmt::runtime(storage.stacked_experts.at(ExpertGateUp)),
                                       layer - config.layers.begin());
  const auto is_present = [&](const std::string& form) {
    return checkpoint.contains(form) || checkpoint.contains(form + ".weight");
  };
  if (!is_present(first_form(storage, name, is_present))) return;
  for (const Part part : {ExpertGate, ExpertUp}) storage.names.erase(part);
  for (const auto& [part, stacked] : storage.stacked_experts) storage.names[part] = stacked;
}

std::vector<Module> modules_of(const Config& config) {
  std::vector<Module> modules;
  for (int64_t layer = 0; layer < std::ssize(config.layers); layer++) {
    for (const auto& [part, name] : config.storage.names) {
      if (layer > 0 && !is_in_layer(part)) continue;
      if (part == Head && config.tied_embeddings) continue;
      const Sizes shape = shape_of(part, config, config.layers[layer]);
      if (std::ranges::count(shape, 0) == 0) modules.push_back({part, layer, shape});
    }
  }
  return modules;
}

bool is_spare(const std::string& tensor, const Config& config) {
  const auto is_under = [&](std::string pattern, int64_t layer) {
    if (pattern.starts_with("model.")) pattern.erase(0, pattern.find('.'));
    return tensor.find(fmt::format(fmt::runtime(pattern), layer) + ".") != tensor.npos;
  };
  const PartNames& names = config.storage.names;
  const std::string& in_layer = names.at(AttentionOutput);
  const int64_t count = std::ssize(config.layers);
  for (int64_t layer = count; layer < count + config.spare_layers; layer++) {
    if (is_under(in_layer.substr(0, in_layer.find('}') + 1), layer)) return true;
  }
  for (int64_t layer = 0; layer < count; layer++) {
    for (const Part part : {Key, Value, KeyNorm}) {
      if (config.layers[layer].cache_of && is_under(names.at(part), layer)) return true;
    }
  }
  return false;
}

WeightSource::WeightSource(const Config& config, const std::optional<Checkpoint>& checkpoint,
                           const std::optional<Adapter>& adapter)
    : config_(config) {
  if (checkpoint) fit_expert_names(*checkpoint, config_);
  const Storage& storage = config_.storage;
  if (checkpoint && holds(*checkpoint, storage, Embedding) && holds(*checkpoint, storage, Head))
    config_.tied_embeddings = false;
  const bool is_tied = config_.tied_embeddings;
  if (adapter) fit_config_to(*adapter);

  Names used, used_of_adapter;
  for (const Module& module : modules_of(config_)) {
    Entry& entry = entries_.emplace_back(Entry{module});
    if (!checkpoint) continue;
    entry.is_transposed =
        storage.layers_transposed && is_in_layer(module.part) && module.shape.size() == 2;
    if (adapter) adapt(*adapter, entry, used_of_adapter);
    find(*checkpoint, entry, is_tied, used);
  }
  if (adapter) {
    for (const std::string& name : adapter->tensors().names()) {
      if (is_spare(name, config_)) used_of_adapter.insert(name);
    }
    adapter->require_all_used(used_of_adapter);
  }
  for (const std::string& name : checkpoint ? checkpoint->names() : std::vector<std::string>()) {
    if (!used.contains(name) && !is_expected_unread(name) && !is_spare(name, config_))
      unread_.push_back(name);
  }
}

void WeightSource::fit_config_to(const Adapter& adapter) {
  const Storage& storage = config_.storage;
  const std::string embedding = present_form(adapter, storage, storage.names.at(Embedding));
  const bool changes_head = adapter.changes(present_form(adapter, storage, storage.names.at(Head)));
  if (config_.tied_embeddings && adapter.keeps_tying() && adapter.changes(embedding) &&
      !changes_head) {
    throw Error("adapter_config.json has ensure_weight_tying, but the adapter lacks lm_head");
  }
  const std::optional<std::string> replacement = adapter.replacement(embedding, "weight");
  if (replacement || changes_head) config_.tied_embeddings = false;
  if (!replacement) return;
  const Sizes shape = adapter.tensors().get(*replacement).shape;
  if (shape.size() == 2 && shape[0] > 0 && shape[0] <= INT32_MAX) config_.vocabulary = shape[0];
}

void WeightSource::adapt(const Adapter& adapter, Entry& entry, Names& used) const {
  const auto& [part, layer, shape] = entry.module;
  if (shape.size() == 3) return;  // Tensors for experts stay unused, and so are refused.
  const std::string module =
      present_form(adapter, config_.storage, entry.module.name(config_.storage));
  if (const auto name = adapter.replacement(module, "weight"))
    find_weight_of(adapter.tensors(), *name, entry, used);
  if (const auto name = adapter.replacement(module, "bias");
      name && config_.biased.contains(part)) {
    entry.bias = require_floats(adapter.tensors().get(*name, {shape[0]}), *name);
    used.insert(*name);
  }
  // This vector is a linear layer with one result.
  if (shape.size() == 1 && part != SharedShare) return;
  entry.lora = adapter.lora(module, is_in_layer(part) ? std::optional(layer) : std::nullopt,
                            stored_shape(entry.module, config_, 2),
                            /*is_embedding=*/is_table(part), used);
}

/// Finds what an adapter has not supplied.
void WeightSource::find(const Checkpoint& checkpoint, Entry& entry, bool is_tied,
                        Names& used) const {
  const Storage& storage = config_.storage;
  const auto& [part, layer, shape] = entry.module;
  std::string name = present_form(checkpoint, storage, entry.module.name(storage));
  if (is_tied && (part == Embedding || part == Head)) {
    // safetensors keeps one name of a tied pair, and it may be either.
    const Part kept = holds(checkpoint, storage, Head) ? Head : Embedding;
    name = present_form(checkpoint, storage, storage.names.at(kept));
  }
  if (config_.biased.contains(part)) {
    const std::string bias = name + (checkpoint.contains(name + "_bias") ? "_bias" : ".bias");
    if (!entry.bias) entry.bias = require_floats(checkpoint.get(bias, shape_of_bias(shape)), bias);
    used.insert(bias);
  }

  if (entry.gain || !entry.matrices.empty()) {
    used.insert(name + ".weight");
  } else if (entry.module.name(storage, 0) == entry.module.name(storage, 1)) {
    // transformers gives no suffix to a tensor that is not a module of its own.
    const bool is_bare = shape.size() != 2 && checkpoint.contains(name);
    if (is_bare && is_of_experts(part)) entry.is_transposed = storage.experts_interleaved;
    find_weight_of(checkpoint, is_bare ? name : name + ".weight", entry, used);
  } else {
    for (int64_t expert = 0; expert < shape[0]; expert++) {
      name = present_form(checkpoint, storage, entry.module.name(storage, expert));
      const StoredWeight& matrix = entry.matrices.emplace_back(
          find_weight(checkpoint, name + ".weight", {shape[1], shape[2]}, storage.quantization));
      used.insert(matrix.tensor_names.begin(), matrix.tensor_names.end());
    }
  }
}

void WeightSource::find_weight_of(const Checkpoint& checkpoint, const std::string& name,
                                  Entry& entry, Names& used) const {
  const Sizes& shape = entry.module.shape;
  if (shape.size() == 1) {
    const Sizes stored = stored_shape(entry.module, config_, checkpoint.get(name).shape.size());
    entry.gain = require_floats(checkpoint.get(name, stored), name);
    used.insert(name);
    return;
  }
  // AWQ and GPTQ lay out every layer alike.
  if (checkpoint.contains(name.substr(0, name.rfind('.')) + ".qweight"))
    entry.is_transposed = false;
  Sizes stored = shape;
  if (entry.is_transposed) std::swap(stored.end()[-2], stored.back());
  const StoredWeight& matrix = entry.matrices.emplace_back(
      find_weight(checkpoint, name, stored, config_.storage.quantization));
  if (entry.is_transposed) require_floats(matrix.values, name);
  used.insert(matrix.tensor_names.begin(), matrix.tensor_names.end());
}

std::optional<DType> WeightSource::dtype() const {
  const std::vector<StoredWeight>& embedding = entries_.front().matrices;
  const std::optional<DType> type = embedding.empty() ? std::nullopt : embedding[0].dtype();
  const auto is_quantised = [](const Entry& entry) {
    return !entry.matrices.empty() && !entry.matrices[0].dtype();
  };
  return type == DType::F32 && std::ranges::any_of(entries_, is_quantised) ? std::nullopt : type;
}

Quantization WeightSource::wanted(const Module& module, const WeightFormat& format) const {
  const Part part = module.part;
  // These are small, and a router's errors change which experts are chosen.
  if (part == Router || part == Positions || (part >= RateDecay && part <= Decay))
    return Quantization::None;
  Role role = Role::Other;
  if (part == (config_.tied_embeddings ? Embedding : Head)) role = Role::Head;
  if (part == Value) role = Role::Value;
  if (part == QueryKeyValue) role = Role::QueryKeyValue;
  if (part == Down || part == ExpertDown) role = Role::Down;
  return format_for(format.quantization, role, module.layer, std::ssize(config_.layers));
}

double WeightSource::bytes_needed(const WeightFormat& format, const Device& device,
                                  distributed::Shards* shards) const {
  const MatrixMaker maker(format.dtype, format.for_cpu, device, shards);
  double total = 0;
  for (const Entry& entry : entries_) {
    if (entry.module.shape.size() == 1) continue;
    const Quantization held = wanted(entry.module, format);
    total += entry.matrices.empty() || entry.is_transposed
                 ? maker.bytes_needed(entry.module.shape, held)
                 : maker.bytes_needed(entry.matrices, held);
    if (!entry.lora) continue;
    const int64_t rank = entry.lora->a.shape[0];
    total +=
        static_cast<double>(sizeof(float)) * rank * (entry.module.shape[0] + entry.module.shape[1]);
  }
  return total;
}

Weights WeightSource::load(const WeightFormat& format, const Device& device,
                           distributed::Shards* shards) const {
  MatrixMaker maker(format.dtype, format.for_cpu, device, shards);
  Weights weights;
  for (const Entry& entry : entries_) {
    const Module& module = entry.module;
    // Norms and biases are too small to be worth a program.
    const auto vector = [&](const std::optional<StoredTensor>& stored, double made_up) {
      const Sizes shape = shape_of_bias(module.shape);
      const int64_t count = shape.size() == 1 ? shape[0] : shape[0] * shape[1];
      const auto values = stored ? read_vector(*stored, "") : std::vector(count, made_up);
      // Checkpoints keep these two in f32, since their small differences matter.
      const bool is_exact =
          config_.storage.f32_vectors || module.part == ChoiceBias || module.part == DecayScale;
      return Buffer::from_doubles(is_exact ? DType::F32 : format.dtype, shape, values).to(device);
    };
    Parameters& parameters = weights[{module.layer, module.part}];
    if (config_.biased.contains(module.part)) parameters.bias = vector(entry.bias, 0.01);
    if (const std::optional<StoredLora>& lora = entry.lora) {
      parameters.lora = {scaled_floats(lora->a, 1, device),
                         scaled_floats(lora->b, lora->scale, device)};
    }
    const Quantization held = wanted(module, format);
    if (module.shape.size() == 1) {
      parameters.gain = vector(entry.gain, made_up_element(module.part, config_.storage));
    } else if (entry.matrices.empty()) {
      parameters.matrix = maker.random(module.shape, held);
    } else if (entry.is_transposed) {
      parameters.matrix = maker.load_transposed(entry.matrices[0], held);
    } else {
      parameters.matrix = maker.load(entry.matrices, held);
    }
  }
  return weights;
}

std::vector<double> read_vector(const StoredTensor& tensor, std::string_view name) {
  const Buffer aligned(require_floats(tensor, name).dtype, tensor.shape);
  aligned.write(tensor.bytes.data(), tensor.bytes.size());
  return aligned.to_doubles();
}

double bytes_read_per_token(const Weights& weights, const Config& config) {
  double total = 0;
  for (const auto& [part, layer, shape] : modules_of(config)) {
    const auto& [matrix, gain, bias, lora] = weights.at({layer, part});
    double bytes = matrix ? matrix->bytes() : gain->bytes();
    if (lora) total += (is_table(part) ? 0 : lora->a.bytes()) + lora->b.bytes();
    if (is_table(part) && (part != Embedding || !config.tied_embeddings)) bytes /= shape[0];
    bytes += bias ? bias->bytes() : 0;
    total += is_of_experts(part) ? bytes / shape[0] * config.experts.chosen : bytes;
  }
  return total;
}

}  // namespace snell::models
