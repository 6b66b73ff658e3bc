#include "weights.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace snell::models {
namespace {

using enum Part;
using Sizes = std::vector<int64_t>;

bool is_in_layer(Part part) { return part > Positions && part < FinalNorm; }

Sizes shape_of(Part part, const Config& config) {
  const int64_t width = config.width;
  const int64_t queries = config.heads * config.head_dim;
  const int64_t keys = config.kv_heads * config.head_dim;
  const ExpertConfig& experts = config.experts;
  // clang-format off
  switch (part) {
    case Embedding: case Head:       return {config.vocabulary, width};
    case Positions:                  return {config.max_positions, width};
    case QueryKeyValue:              return {queries + 2 * keys, width};
    case Query:                      return {queries, width};
    case Key: case Value:            return {keys, width};
    case QueryNorm:                  return {config.norms_all_heads ? queries : config.head_dim};
    case KeyNorm:                    return {config.norms_all_heads ? keys : config.head_dim};
    case AttentionOutput:            return {width, queries};
    case GateUp:                     return {2 * config.mlp_width, width};
    case Gate: case Up:              return {config.mlp_width, width};
    case Down:                       return {width, config.mlp_width};
    case Router:                     return {experts.count, width};
    case ExpertGateUp:               return {experts.count, 2 * experts.width, width};
    case ExpertGate: case ExpertUp:  return {experts.count, experts.width, width};
    case ExpertDown:                 return {experts.count, width, experts.width};
    default:                         return {width};
  }
  // clang-format on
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
    return contains_weight(checkpoint, form + ".weight");
  });
}

std::string present_form(const Adapter& adapter, const Storage& storage, const std::string& name) {
  return first_form(storage, name, [&](const std::string& form) { return adapter.changes(form); });
}

bool holds(const Checkpoint& checkpoint, const Storage& storage, Part part) {
  return contains_weight(checkpoint,
                         present_form(checkpoint, storage, storage.names.at(part)) + ".weight");
}

/// Tables that older checkpoints hold though they follow from the settings, and the vision half of
/// a multimodal model.
bool is_expected_unread(const std::string& name) {
  for (const char* end : {"rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"}) {
    if (name.ends_with(end)) return true;
  }
  return name.find("vision_tower.") != name.npos ||
         name.find("multi_modal_projector.") != name.npos;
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
  if (layer == config.layers.end()) return;
  const std::string name = fmt::format(fmt::runtime(storage.stacked_experts.at(ExpertGateUp)),
                                       layer - config.layers.begin());
  if (!checkpoint.contains(name) && !checkpoint.contains(name + ".weight")) return;
  for (const Part part : {ExpertGate, ExpertUp}) storage.names.erase(part);
  for (const auto& [part, stacked] : storage.stacked_experts) storage.names[part] = stacked;
}

std::vector<Module> modules_of(const Config& config) {
  std::vector<Module> modules;
  for (int64_t layer = 0; layer < std::ssize(config.layers); layer++) {
    const bool has_experts = config.layers[layer].has_experts;
    for (const auto& [part, name] : config.storage.names) {
      if (layer > 0 && !is_in_layer(part)) continue;
      if (part == Head && config.tied_embeddings) continue;
      if (has_experts ? part >= GateUp && part <= Down : part >= Router && part <= ExpertDown)
        continue;
      modules.push_back({part, layer, shape_of(part, config)});
    }
  }
  return modules;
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
  if (adapter) adapter->require_all_used(used_of_adapter);
  for (const std::string& name : checkpoint ? checkpoint->names() : std::vector<std::string>()) {
    if (!used.contains(name) && !is_expected_unread(name)) unread_.push_back(name);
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
  if (shape.size() == 1) return;
  entry.lora = adapter.lora(module, is_in_layer(part) ? std::optional(layer) : std::nullopt, shape,
                            /*is_embedding=*/part <= Positions, used);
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
    const std::string bias = name + ".bias";
    if (!entry.bias) entry.bias = require_floats(checkpoint.get(bias, {shape[0]}), bias);
    used.insert(bias);
  }

  if (entry.gain || !entry.matrices.empty()) {
    used.insert(name + ".weight");
  } else if (entry.module.name(storage, 0) == entry.module.name(storage, 1)) {
    // transformers gives a tensor of experts no suffix.
    const bool is_bare = shape.size() == 3 && checkpoint.contains(name);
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
    entry.gain = require_floats(checkpoint.get(name, shape), name);
    used.insert(name);
    return;
  }
  // AWQ and GPTQ lay out every layer alike.
  if (checkpoint.contains(name.substr(0, name.rfind('.')) + ".qweight"))
    entry.is_transposed = false;
  const StoredWeight& matrix = entry.matrices.emplace_back(
      find_weight(checkpoint, name, entry.is_transposed ? Sizes{shape[1], shape[0]} : shape,
                  config_.storage.quantization));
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
  if (part == Router || part == Positions) return Quantization::None;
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
      const auto values = stored ? read_vector(*stored, "") : std::vector(module.shape[0], made_up);
      const DType type = config_.storage.f32_vectors ? DType::F32 : format.dtype;
      return Buffer::from_doubles(type, {module.shape[0]}, values).to(device);
    };
    Parameters& parameters = weights[{module.layer, module.part}];
    if (config_.biased.contains(module.part)) parameters.bias = vector(entry.bias, 0.01);
    if (const std::optional<StoredLora>& lora = entry.lora) {
      parameters.lora = {scaled_floats(lora->a, 1, device),
                         scaled_floats(lora->b, lora->scale, device)};
    }
    const Quantization held = wanted(module, format);
    if (module.shape.size() == 1) {
      parameters.gain = vector(entry.gain, config_.storage.norms_lack_one ? 0 : 1);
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
    if (lora) total += (part <= Positions ? 0 : lora->a.bytes()) + lora->b.bytes();
    if (shape.size() == 3) bytes = bytes / shape[0] * config.experts.chosen;
    if (part == Positions || (part == Embedding && !config.tied_embeddings)) bytes /= shape[0];
    total += bytes + (bias ? bias->bytes() : 0);
  }
  return total;
}

}  // namespace snell::models
