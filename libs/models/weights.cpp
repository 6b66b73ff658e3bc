#include "weights.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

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
    case QueryNorm: case KeyNorm:    return {config.head_dim};
    case AttentionOutput:            return {width, queries};
    case GateUp:                     return {2 * config.mlp_width, width};
    case Gate: case Up:              return {config.mlp_width, width};
    case Down:                       return {width, config.mlp_width};
    case Router:                     return {experts.count, width};
    case ExpertGate: case ExpertUp:  return {experts.count, experts.width, width};
    case ExpertDown:                 return {experts.count, width, experts.width};
    default:                         return {width};
  }
  // clang-format on
}

/// The one of a name's forms that the checkpoint has, else the name itself.
std::string present_form(const Checkpoint& checkpoint, const Storage& storage,
                         const std::string& name) {
  if (contains_weight(checkpoint, name + ".weight")) return name;
  for (const auto& [prefix, replacement] : storage.prefixes) {
    if (!name.starts_with(prefix)) continue;
    std::string form = replacement + name.substr(prefix.size());
    if (contains_weight(checkpoint, form + ".weight")) return form;
  }
  return name;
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

bool has_own_head(const Config& config, const Checkpoint& checkpoint) {
  return std::ranges::all_of(std::array{Embedding, Head}, [&](Part part) {
    const std::string& name = config.storage.names.at(part);
    return contains_weight(checkpoint, present_form(checkpoint, config.storage, name) + ".weight");
  });
}

WeightSource::WeightSource(const Config& config, const std::optional<Checkpoint>& checkpoint)
    : config_(config) {
  for (const Module& module : modules_of(config)) {
    entries_.push_back({module});
    if (checkpoint) find(*checkpoint, entries_.back());
  }
}

void WeightSource::find(const Checkpoint& checkpoint, Entry& entry) const {
  const Storage& storage = config_.storage;
  const auto& [part, layer, shape] = entry.module;
  std::string name = present_form(checkpoint, storage, entry.module.name(storage));
  if (part == Embedding && config_.tied_embeddings &&
      !contains_weight(checkpoint, name + ".weight")) {
    // safetensors keeps one name of a tied pair, and it may be either.
    const std::string head = present_form(checkpoint, storage, storage.names.at(Head));
    if (contains_weight(checkpoint, head + ".weight")) name = head;
  }
  const auto vector = [&](const std::string& full_name) {
    return require_floats(checkpoint.get(full_name, {entry.module.shape[0]}), full_name);
  };
  if (config_.biased.contains(part)) entry.bias = vector(name + ".bias");

  entry.is_transposed = storage.layers_transposed && is_in_layer(part) && shape.size() == 2;
  if (shape.size() == 1) {
    entry.gain = vector(name + ".weight");
  } else if (entry.is_transposed) {
    entry.matrices = {find_weight(checkpoint, name + ".weight", {shape[1], shape[0]})};
    require_floats(entry.matrices[0].values, name + ".weight");
  } else if (entry.module.name(storage, 0) == entry.module.name(storage, 1)) {
    entry.matrices = {find_weight(checkpoint, name + ".weight", shape)};
  } else {
    for (int64_t expert = 0; expert < shape[0]; expert++) {
      name = present_form(checkpoint, storage, entry.module.name(storage, expert));
      entry.matrices.push_back(find_weight(checkpoint, name + ".weight", {shape[1], shape[2]}));
    }
  }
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
    const auto& [matrix, gain, bias] = weights.at({layer, part});
    double bytes = matrix ? matrix->bytes() : gain->bytes();
    if (shape.size() == 3) bytes = bytes / shape[0] * config.experts.chosen;
    if (part == Positions || (part == Embedding && !config.tied_embeddings)) bytes /= shape[0];
    total += bytes + (bias ? bias->bytes() : 0);
  }
  return total;
}

}  // namespace snell::models
