#include "decoder.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "routing.hpp"
#include "snell/nn/transformer.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

using enum DType;
using enum Part;

/// x · yᵀ with an f32 result. Rounding `x` to a narrower `y`'s type permits matrix instructions.
Tensor product(const Tensor& x, const Tensor& y) {
  return matmul(widen(to(x, y.dtype())), transpose(widen(y), -2, -1));
}

Tensor product(const Weight::Factors& factors) { return product(factors.input, factors.matrix); }

Tensor soft_cap(const Tensor& x, std::optional<double> cap) {
  return cap ? tanh(x * (1 / *cap)) * *cap : x;
}

double greatest_finite(DType type) {
  return type == E4M3 ? 448 : type == F16 ? 0x1.ffcp15 : type == BF16 ? 0x1.fep127 : FLT_MAX;
}

/// For reports, in the order of Part.
constexpr std::array part_labels = {"embedding",
                                    "positions",
                                    "attention_norm",
                                    "query_key_value",
                                    "query",
                                    "key",
                                    "value",
                                    "query_norm",
                                    "key_norm",
                                    "attention_output",
                                    "after_attention_norm",
                                    "mlp_norm",
                                    "gate_up",
                                    "gate",
                                    "up",
                                    "down",
                                    "router",
                                    "expert_gate_up",
                                    "expert_gate",
                                    "expert_up",
                                    "expert_down",
                                    "after_mlp_norm",
                                    "final_norm",
                                    "head"};
static_assert(part_labels.size() == static_cast<size_t>(Head) + 1);

/// Labels the ops that are added to a graph while it lives.
class Labelling {
 public:
  Labelling(const Graph& graph, const Label& label) : graph_(graph), outer_(graph_.label(label)) {}
  Labelling(const Labelling&) = delete;
  ~Labelling() { graph_.label(outer_); }

 private:
  Graph graph_;
  Label outer_;
};

/// Everything between two products is f32, whatever the type of the weights.
class Decoder {
 public:
  Decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
          const Tensor& positions, const Dim& reach, std::optional<Paging> paging = {})
      : config_(config),
        weights_(weights),
        memory_(memory),
        graph_(positions.graph()),
        positions_(positions),
        reach_(reach),
        paging_(std::move(paging)) {}

  /// The tokens are those of whole texts, `reach` of each, and nothing is cached.
  Decoder& without_cache() {
    has_cache_ = false;
    return *this;
  }

  Tensor last_states(Tensor tokens) {
    Tensor angle_rows = in_context();
    if (const std::optional<int64_t> limit = memory_.longest_short) {
      const Tensor is_short = (tokens >= 0) & (angle_rows < *limit);
      angle_rows = where(is_short, angle_rows + memory_.length, angle_rows);
      tokens = where(tokens < 0, -1 - tokens, tokens);
    }
    for (const auto& [cosines, sines] : memory_.angles) {
      rotations_.push_back({index_select(graph_.constant(cosines), 0, angle_rows),
                            index_select(graph_.constant(sines), 0, angle_rows),
                            config_.storage.rotates_neighbours});
    }
    Tensor x = look_up(tokens, Embedding);
    if (config_.embedding_scale) x = x * *config_.embedding_scale;
    if (has(Positions)) x = x + look_up(in_context(), Positions);
    for (; layer_ < std::ssize(config_.layers); layer_++) x = block()(x, context());
    layer_ = 0;
    return norm(x, FinalNorm);
  }

  Tensor logits(const Tensor& tokens) {
    const Tensor x = last_states(tokens);
    const Labelling head = labelling("linear", Head);
    const Tensor scores = has(Head) ? project(x, Head) : times(x, Embedding);
    return soft_cap(config_.logit_divisor ? scores * (1 / *config_.logit_divisor) : scores,
                    config_.logit_cap);
  }

  /// For each token that `logits` has put into pages, whether any of its keys or values was
  /// clamped.
  Tensor clamped() const {
    return flatten(amax(largest_stored_, {0, 3})) >= greatest_finite(memory_.cache[0].keys.dtype());
  }

 private:
  bool has(Part part) const { return weights_.contains({layer_, part}); }
  const Parameters& parameters(Part part) const { return weights_.at({layer_, part}); }
  const LayerConfig& layer() const { return config_.layers[layer_]; }
  DType model_type() const { return memory_.dtype; }

  Labelling labelling(const char* op, Part part) const {
    const char* name = part_labels[static_cast<size_t>(part)];
    const bool is_in_layer = part > Positions && part < FinalNorm;
    return {graph_, {op, is_in_layer ? fmt::format("layers.{}.{}", layer_, name) : name}};
  }

  bool is_batch() const { return paging_ && paging_->tables.size(0) != 1; }

  /// The padding of a last page may lie past the context.
  Tensor in_context() const {
    const bool overhangs = paging_ && memory_.length % paging_->page_size != 0;
    return overhangs ? minimum(positions_, memory_.length - 1) : positions_;
  }

  Tensor with_bias(const Tensor& x, Part part) {
    const std::optional<Buffer>& bias = parameters(part).bias;
    return bias ? x + to(graph_.constant(*bias), F32) : x;
  }

  /// `multiply` gives the product of its argument with the part's matrix.
  Tensor times(const Tensor& x, Part part, const nn::Module& multiply) const {
    // One row gains nothing by it, and the head's and the router's small differences decide tokens.
    const bool rounds = config_.fp8_activations && positions_.size(0) != 1 &&
                        parameters(part).matrix->format() == Quantization::FP8_E4M3 &&
                        part != Head && part != Embedding && part != Router;
    if (!rounds) return multiply(x);
    const Tensor scale = maximum(amax(abs(x), -1, true), FLT_MIN * 1e3) / greatest_finite(E4M3);
    return multiply(to(x / scale, E4M3)) * scale;
  }

  Tensor times(const Tensor& x, Part part) const {
    return times(x, part, [&](const Tensor& rows) {
      return product(parameters(part).matrix->factors(rows, model_type()));
    });
  }

  Tensor project(const Tensor& x, Part part) {
    const Labelling own = labelling("linear", part);
    const Tensor y = with_bias(times(x, part), part);
    const std::optional<Lora>& lora = parameters(part).lora;
    return lora ? y + product(product(x, graph_.constant(lora->a)), graph_.constant(lora->b)) : y;
  }

  Tensor look_up(const Tensor& ids, Part part) {
    const Labelling own = labelling("embedding", part);
    const Tensor rows = parameters(part).matrix->rows(ids);
    const std::optional<Lora>& lora = parameters(part).lora;
    if (!lora) return rows;
    const Tensor picked = embedding(ids, transpose(graph_.constant(lora->a), 0, 1));
    return rows + product(picked, graph_.constant(lora->b));
  }

  /// Along the last axis, if the model has this norm.
  Tensor norm(const Tensor& x, Part part) {
    if (!has(part)) return x;
    const Labelling own = labelling("norm", part);
    Tensor gain = to(graph_.constant(*parameters(part).gain), F32);
    if (config_.storage.norms_lack_one) gain = gain + 1;
    const double epsilon = config_.norm_epsilon;
    return with_bias(config_.centres_norms ? layer_norm(x, gain.shape(), gain, {}, epsilon)
                                           : rms_norm(x, gain.shape(), gain, epsilon),
                     part);
  }

  nn::Module norm(Part part) {
    return [this, part](const Tensor& x) { return norm(x, part); };
  }

  /// What becomes of the result of attention, or of the MLP, before it is added.
  nn::Module ending(Part last_norm) {
    return [this, last_norm](const Tensor& x) {
      const Tensor y = norm(x, last_norm);
      return config_.residual_scale ? y * *config_.residual_scale : y;
    };
  }

  nn::Linear projection(Part part) {
    return nn::Linear::custom([this, part](const Tensor& x) { return project(x, part); });
  }

  /// The projections that `part` holds side by side. They must all be called on one tensor, since
  /// the first call makes the product for all.
  std::vector<nn::Linear> projections(Part part, const Shape& sizes) {
    const auto results = std::make_shared<std::vector<Tensor>>();
    std::vector<nn::Linear> all;
    for (size_t i = 0; i < sizes.size(); i++) {
      all.push_back(nn::Linear::custom([=, this](const Tensor& x) {
        if (results->empty()) *results = split_with_sizes(project(x, part), sizes, 1);
        return (*results)[i];
      }));
    }
    return all;
  }

  nn::Module activation() const {
    if (config_.activation == Activation::Silu) return silu;
    if (config_.activation == Activation::Relu) return relu;
    return nn::GELU{.tanh = config_.activation == Activation::TanhGelu};
  }

  nn::Module mlp() {
    if (has(Router)) return std::bind_front(&Decoder::experts, this);
    if (has(Gate))
      return nn::GatedMLP{projection(Gate), projection(Up), projection(Down), activation()};
    if (!has(GateUp)) return nn::MLP{projection(Up), projection(Down), activation()};
    const auto halves = projections(GateUp, {config_.mlp_width, config_.mlp_width});
    return nn::GatedMLP{halves[0], halves[1], projection(Down), activation()};
  }

  Tensor experts(const Tensor& x) {
    const Routing routing(project(x, Router), config_.experts);
    const auto chosen = [&](Part part) {
      return nn::Linear::custom([&, part](const Tensor& blocks) {
        const Labelling own = labelling("linear", part);
        const Weight& all = *parameters(part).matrix;
        return times(blocks, part, [&](const Tensor& rows) {
          return product(all.factors(rows, routing.experts(), config_.experts.count, model_type()));
        });
      });
    };
    if (has(ExpertGateUp)) {
      const auto halves = chunk(chosen(ExpertGateUp)(routing.dispatch(x)), 2, -1);
      return routing.combine(chosen(ExpertDown)(activation()(halves[0]) * halves[1]));
    }
    const nn::GatedMLP each{chosen(ExpertGate), chosen(ExpertUp), chosen(ExpertDown), activation()};
    return routing.combine(each(routing.dispatch(x)));
  }

  nn::TransformerBlock block() {
    const int64_t shared = config_.kv_heads * config_.head_dim;
    const std::vector<nn::Linear> inputs =
        has(QueryKeyValue)
            ? projections(QueryKeyValue, {config_.heads * config_.head_dim, shared, shared})
            : std::vector{projection(Query), projection(Key), projection(Value)};
    const bool norms_heads = !config_.norms_all_heads;
    const auto normed = [this](const nn::Linear& input, Part part) {
      return nn::Linear::custom([=, this](const Tensor& x) { return norm(input(x), part); });
    };
    return {.attention_norm = norm(AttentionNorm),
            .attention = {.query = norms_heads ? inputs[0] : normed(inputs[0], QueryNorm),
                          .key = norms_heads ? inputs[1] : normed(inputs[1], KeyNorm),
                          .value = inputs[2],
                          .output = projection(AttentionOutput),
                          .heads = config_.heads,
                          .query_norm = norms_heads ? norm(QueryNorm) : nullptr,
                          .key_norm = norms_heads ? norm(KeyNorm) : nullptr,
                          .head_size = config_.head_dim},
            .mlp_norm = norm(MlpNorm),
            .mlp = mlp(),
            .after_attention_norm = ending(AfterAttentionNorm),
            .after_mlp_norm = ending(AfterMlpNorm)};
  }

  nn::Context context() {
    const ContextMemory::Layer& cache = memory_.cache[layer_];
    const std::optional<size_t> rotary = layer().rotary;
    return {.positions = positions_,
            .rotation = rotary ? std::optional(rotations_[*rotary]) : std::nullopt,
            .custom_cache =
                nn::CustomCache{std::bind_front(&Decoder::append, this, "keys", cache.keys),
                                std::bind_front(&Decoder::append, this, "values", cache.values),
                                std::bind_front(&Decoder::attend, this)}};
  }

  /// Writes `rows` at the tokens' positions, and returns the cache within reach.
  Tensor append(const char* name, const Buffer& cache, const Tensor& rows) {
    if (!has_cache_) return to(rows, model_type());
    const std::string state = fmt::format("layer.{}.{}", layer_, name);
    if (paging_) return append_to_pages(state, cache, rows);
    return narrow(nn::write_to_cache(graph_.state(state, cache), positions_, rows), 1, 0, reach_);
  }

  /// Returns each sequence's own pages, one sequence after another.
  Tensor append_to_pages(const std::string& name, const Buffer& cache, const Tensor& rows) {
    const auto& [page, tables, targets] = *paging_;
    const int64_t heads = config_.kv_heads;
    const int64_t size = config_.head_dim;
    // A scatter takes its indices in turn, so a prompt is written by pages and not by tokens.
    const int64_t run = targets.size(0) == rows.size(1) ? 1 : page;
    const std::vector<int64_t> shape = {heads, cache.shape()[1] / run, run, size};
    const std::optional<Device> gpu = cache.device();
    const Tensor before =
        graph_.state(name, gpu ? Buffer::wrap(cache.dtype(), shape, cache.data(), *gpu)
                               : Buffer::wrap(cache.dtype(), shape, cache.data()));
    // A masked NaN may still count, and would reach whichever sequence has its page next.
    // So it is clamped as an overflow is, and `clamped` reports both.
    const double most = greatest_finite(cache.dtype());
    const Tensor finite = to(clamp(where(isnan(rows), most, rows), -most, most), cache.dtype());
    const Tensor after =
        index_copy(before, 1, targets, unflatten(finite, 1, {targets.size(0), run}));
    graph_.update(before, after);
    // Read back from the cache, so that one kernel checks all layers and the others are unchanged.
    const Tensor stored = abs(to(index_select(after, 1, targets), F32));
    largest_stored_ = largest_stored_.defined() ? maximum(largest_stored_, stored) : stored;
    const Tensor pages = reshape(after, {heads, -1, page, size});
    // An index that is clamped is not checked on every run.
    const Tensor own = minimum(to(tables, U32), pages.size(1) - 1);
    return to(flatten(index_select(pages, 1, flatten(own)), 1, 2), model_type());
  }

  /// [tokens, reach]
  Tensor seen() const {
    const Tensor queries = unsqueeze(has_cache_ ? positions_ : arange(graph_, reach_, I32), 1);
    const bool slides = layer().window.value_or(reach_.max()) < reach_.max();
    return nn::causal_mask(queries, arange(graph_, reach_, I32),
                           slides ? layer().window : std::nullopt);
  }

  /// `queries` is [heads, tokens, head_dim].
  Tensor grown(const Tensor& queries) const {
    if (!config_.score_growth) return queries;
    const auto [rate, period] = *config_.score_growth;
    return queries * unsqueeze(1 + rate * log(1 + to(floor_divide(positions_, period), F32)), 1);
  }

  /// Unlike scaled_dot_product_attention, it multiplies in the model's type and may cap the scores.
  Tensor attend(const Tensor& heads, const nn::KeysValues& cached) const {
    const Labelling own(graph_, {"attention", fmt::format("layers.{}", layer_)});
    const auto& [keys, values] = cached;
    const Tensor queries =
        unflatten(grown(heads), 0, {config_.kv_heads, config_.heads / config_.kv_heads});

    // In a batch, the rows that share their keys are a sequence's heads, and not a head's tokens.
    const auto rows = [&](const Tensor& y) { return is_batch() ? transpose(y, 1, 2) : y; };
    const auto by_text = [&](const Tensor& y) {
      return has_cache_ ? y : unflatten(y, 2, {-1, reach_});
    };
    const auto shared = [&](const Tensor& y) {
      return is_batch() ? unflatten(y, 1, {positions_.size(0), reach_}) : by_text(unsqueeze(y, 1));
    };
    const Tensor scores = soft_cap(
        product(by_text(rows(queries)), shared(keys)) * layer().score_scale, config_.score_cap);
    const Tensor shares =
        softmax(where(is_batch() ? unsqueeze(seen(), 1) : seen(), scores, -INFINITY), -1);
    const Tensor mixed = rows(product(shares, transpose(shared(values), -2, -1)));
    return flatten(permute(flatten(mixed, 2, -2), {2, 0, 1, 3}), 1);
  }

  const Config& config_;
  const Weights& weights_;
  const ContextMemory& memory_;
  Graph graph_;
  Tensor positions_;
  Dim reach_;
  std::optional<Paging> paging_;
  bool has_cache_ = true;
  std::vector<nn::Rotation> rotations_;
  /// The greatest magnitude in any layer's keys and values: [kv_heads, targets, run, head_dim].
  Tensor largest_stored_;
  int64_t layer_ = 0;  // the one being built
};

ContextMemory::Angles tabulate(const Rotary& rotary, int64_t length, int64_t short_rows,
                               const Device& device) {
  const auto amplitude = static_cast<float>(rotary.amplitude);
  std::vector<float> cosines;
  std::vector<float> sines;
  for (int64_t row = 0; row < length + short_rows; row++) {
    const int64_t position = row % length;
    const bool is_long = row < length && length > rotary.longest_short_context;
    const std::vector<float>& frequencies = is_long ? rotary.long_frequencies : rotary.frequencies;
    for (const float sign : {-1.0f, 1.0f}) {
      for (const float frequency : frequencies) {
        // In f32, as the models were trained: an exact angle differs at late positions.
        const float angle = static_cast<float>(position) * frequency;
        cosines.push_back(amplitude * std::cos(angle));
        sines.push_back(sign * amplitude * std::sin(angle));
      }
    }
  }
  const std::vector<int64_t> shape = {length + short_rows, 2, std::ssize(rotary.frequencies)};
  return {Buffer(cosines, shape).to(device), Buffer(sines, shape).to(device)};
}

}  // namespace

void check_context(const Config& config, int64_t length) {
  if (length > config.max_positions && !config.why_no_longer.empty())
    throw Error(fmt::format("the context cannot be {}: {}", length, config.why_no_longer));
}

ContextMemory::ContextMemory(const Config& config, DType dtype, int64_t length,
                             const Device& device, std::optional<int64_t> places,
                             std::optional<DType> cache_dtype)
    : dtype(dtype), length(length) {
  check_context(config, length);
  const std::vector<int64_t> shape = {config.kv_heads, places.value_or(length), config.head_dim};
  while (cache.size() < config.layers.size()) {
    const DType type = cache_dtype.value_or(dtype);
    cache.push_back({Buffer(type, shape, device), Buffer(type, shape, device)});
  }
  for (const Rotary& rotary : config.rotaries) {
    if (rotary.longest_short_context < length) longest_short = rotary.longest_short_context;
  }
  for (const Rotary& rotary : config.rotaries)
    angles.push_back(tabulate(rotary, length, longest_short.value_or(0), device));
}

std::vector<int32_t> marked(std::span<const int32_t> ids, bool is_long) {
  std::vector<int32_t> result;
  for (const int32_t id : ids) result.push_back(marked(id, is_long));
  return result;
}

double cache_bytes_per_token(const Config& config, DType dtype) {
  return cache_bytes_read(config, dtype, 1);
}

double cache_bytes_read(const Config& config, DType dtype, double cached) {
  double rows = 0;
  for (const LayerConfig& layer : config.layers) {
    rows += std::min<double>(cached, layer.window.value_or(INT32_MAX));
  }
  return 2 * rows * config.kv_heads * config.head_dim * size_of(dtype);
}

Tensor decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
               const Tensor& tokens, const Tensor& position, int64_t reach) {
  const Tensor positions = position + arange(tokens.graph(), tokens.size(0), I32);
  return Decoder(config, weights, memory, positions, reach).logits(tokens);
}

Tensor last_states(const Config& config, const Weights& weights, const ContextMemory& memory,
                   const Tensor& texts) {
  const Dim length = texts.size(1);
  const Tensor positions = flatten(expand(arange(texts.graph(), length, I32), texts.shape()));
  Decoder model(config, weights, memory, positions, length);
  return unflatten(model.without_cache().last_states(flatten(texts)), 0, texts.shape());
}

Tensor decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
               const Tensor& tokens, const Tensor& positions, const Paging& paging) {
  const Dim reach = paging.tables.size(1) * paging.page_size;
  Decoder model(config, weights, memory, positions, reach, paging);
  const Tensor logits = model.logits(tokens);
  tokens.graph().output("clamped", to(model.clamped(), I32));
  return logits;
}

}  // namespace snell::models
