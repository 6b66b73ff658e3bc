// BERT, and the families that vary it.
#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "embed/encoder_weights.hpp"
#include "snell/nn/transformer.hpp"

namespace snell::embed {
namespace {

/// A checkpoint's names within a layer's "attention".
struct AttentionNames {
  const char *query, *key, *value, *output, *norm;
};
constexpr AttentionNames bert_attention = {"self.query", "self.key", "self.value", "output.dense",
                                           "output.LayerNorm"};
constexpr AttentionNames mpnet_attention = {"attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"};

struct EncoderFamily {
  std::string_view model_type;
  const char* prefix;  ///< Of the names in a checkpoint that has a head.
  AttentionNames attention = bert_attention;
  /// The head's two linear layers, which have a tanh between them.
  const char* head_hidden = "classifier.dense";
  const char* head_output = "classifier.out_proj";
  /// Positions count on from the id of the padding token, and skip that token.
  bool counts_from_padding = true;
  bool has_token_types = true;
  /// Attention adds a learned bias for the distance between two tokens.
  bool has_distance_bias = false;
};

constexpr std::array encoder_families = {
    EncoderFamily{.model_type = "bert",
                  .prefix = "bert.",
                  .head_hidden = "pooler.dense",
                  .head_output = "classifier",
                  .counts_from_padding = false},
    EncoderFamily{.model_type = "roberta", .prefix = "roberta."},
    EncoderFamily{.model_type = "xlm-roberta", .prefix = "roberta."},
    EncoderFamily{.model_type = "mpnet",
                  .prefix = "mpnet.",
                  .attention = mpnet_attention,
                  .has_token_types = false,
                  .has_distance_bias = true}};

const EncoderFamily* encoder_family(const nn::Config& config) {
  const auto found = std::ranges::find(encoder_families, config["model_type"].text(""),
                                       &EncoderFamily::model_type);
  return found == encoder_families.end() ? nullptr : &*found;
}

nn::Module mlp_activation(const nn::Config& setting) {
  const std::string name = setting.text("gelu");
  if (name == "gelu") return nn::GELU();
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return nn::GELU{.tanh = true};
  if (name == "relu") return relu;
  if (name == "silu" || name == "swish") return silu;
  setting.refuse();
}

int64_t size_up_to(const nn::Config& setting, int64_t most) {
  if (setting.size() > most) setting.refuse();
  return setting.size();
}

struct EncoderSettings {
  explicit EncoderSettings(const nn::Config& config)
      : family(*encoder_family(config)),
        vocabulary(config["vocab_size"].size()),
        width(size_up_to(config["hidden_size"], 1 << 20)),
        mlp_width(size_up_to(config["intermediate_size"], 1 << 20)),
        layers(size_up_to(config["num_hidden_layers"], 1024)),
        heads(config["num_attention_heads"].size()),
        positions(size_up_to(config["max_position_embeddings"], 1 << 20)),
        token_types(family.has_token_types ? config["type_vocab_size"].size(2) : 0),
        padding_id(config["pad_token_id"].integer(1)),
        epsilon(config["layer_norm_eps"].number(1e-12)),
        activation(mlp_activation(config["hidden_act"])) {
    config.expect(R"({"is_decoder": false, "add_cross_attention": false, "is_causal": false,
                      "position_embedding_type": "absolute"})");
    // transformers' MPNet has these two built in, whatever the file says.
    if (family.has_distance_bias)
      config.expect(R"({"pad_token_id": 1, "relative_attention_num_buckets": 32})");
    if (width % heads != 0) config["num_attention_heads"].refuse();
    if (family.counts_from_padding && (padding_id < 0 || padding_id >= positions - 1))
      config["pad_token_id"].refuse();
  }

  int64_t max_tokens() const {
    return positions - (family.counts_from_padding ? padding_id + 1 : 0);
  }

  EncoderFamily family;
  int64_t vocabulary, width, mlp_width, layers, heads, positions, token_types, padding_id;
  double epsilon;
  nn::Module activation;
};

/// Which of 32 biases a key gets that lies `distance` after its query. On each side, the nearest
/// eight distances have one each, and from there on each doubling of the distance has two.
int32_t distance_bucket(int64_t distance) {
  const auto far = static_cast<uint64_t>(std::abs(distance));
  const uint64_t bucket = far < 8 ? far : std::min<uint64_t>(15, 1 + std::bit_width(far * far));
  return static_cast<int32_t>(bucket) + (distance > 0 ? 16 : 0);
}

class Encoder {
 public:
  Encoder(const EncoderSettings& settings, const Batch& batch, const WeightPlan& plan)
      : settings_(settings),
        batch_(batch),
        quantization_(plan.format.quantization),
        graph_(batch.ids.graph()),
        weights_(graph_, plan, settings.family.prefix) {}

  Tensor run(Wanted wanted) {
    const Tensor is_token = arange(graph_, batch_.ids.size(1), DType::I32) < batch_.lengths;
    Tensor mask = unsqueeze(unsqueeze(is_token, 1), 1);
    if (settings_.family.has_distance_bias) mask = where(mask, distance_bias(), -INFINITY);

    Tensor x = embeddings();
    for (int64_t layer = 0; layer < settings_.layers; layer++) {
      const nn::TransformerBlock parts = block(layer);
      if (wanted == Wanted::EveryToken || layer + 1 < settings_.layers) {
        x = parts(x, {.mask = mask});
        continue;
      }
      // In the last layer, the other tokens are needed only for their keys and values.
      const Tensor first = narrow(x, 1, 0, 1);
      x = parts.attention_norm(first + parts.attention.cross(first, parts.attention.keys_values(x),
                                                             narrow(mask, 2, 0, 1)));
      x = parts.mlp_norm(x + parts.mlp(x));
    }
    if (wanted != Wanted::Score) return x;
    const int64_t width = settings_.width;
    const Tensor hidden =
        tanh(weights_.linear(settings_.family.head_hidden, width, width)(select(x, 1, 0)));
    return weights_.linear(settings_.family.head_output, width, 1)(hidden);
  }

 private:
  nn::LayerNorm norm(const std::string& module) {
    return weights_.norm(module, settings_.width, settings_.epsilon);
  }

  Tensor positions() {
    if (!settings_.family.counts_from_padding)
      return arange(graph_, batch_.ids.size(1), DType::I32);
    const Tensor counts = to(batch_.ids != settings_.padding_id, DType::I32);
    return cumsum(counts, 1, DType::I32) * counts + settings_.padding_id;
  }

  Tensor embeddings() {
    const auto look_up = [&](const std::string& table, int64_t rows, const Tensor& ids) {
      return weights_.look_up("embeddings." + table, rows, settings_.width, ids);
    };
    Tensor x = look_up("word_embeddings", settings_.vocabulary, batch_.ids);
    if (settings_.family.has_token_types)
      x = x + look_up("token_type_embeddings", settings_.token_types, batch_.types);
    x = x + look_up("position_embeddings", settings_.positions, positions());
    return norm("embeddings.LayerNorm")(x);
  }

  /// [heads, queries, keys], as a view of one bias for each head and distance.
  Tensor distance_bias() {
    const int64_t most = settings_.max_tokens();
    std::vector<int32_t> buckets;
    for (int64_t distance = 1 - most; distance < most; distance++)
      buckets.push_back(distance_bucket(distance));
    const Tensor by_distance =
        weights_.look_up("encoder.relative_attention_bias", 32, settings_.heads,
                         graph_.constant(Buffer(buckets, {std::ssize(buckets)})));
    const Tensor all = flip(unfold(transpose(by_distance, 0, 1), 1, most, 1), 1);
    const Dim tokens = batch_.ids.size(1);
    return narrow(narrow(all, 1, 0, tokens), 2, 0, tokens);
  }

  nn::TransformerBlock block(int64_t layer) {
    using models::Role;
    const std::string start = fmt::format("encoder.layer.{}.", layer), in_attention = "attention.";
    const AttentionNames& names = settings_.family.attention;
    const int64_t width = settings_.width, inner = settings_.mlp_width;
    const auto part = [&](const std::string& name, int64_t in, int64_t out,
                          Role role = Role::Other) {
      return weights_.linear(start + name, in, out,
                             models::format_for(quantization_, role, layer, settings_.layers));
    };
    return {.attention_norm = norm(start + in_attention + names.norm),
            .attention = {.query = part(in_attention + names.query, width, width),
                          .key = part(in_attention + names.key, width, width),
                          .value = part(in_attention + names.value, width, width, Role::Value),
                          .output = part(in_attention + names.output, width, width),
                          .heads = settings_.heads,
                          .head_size = width / settings_.heads},
            .mlp_norm = norm(start + "output.LayerNorm"),
            .mlp = nn::MLP{part("intermediate.dense", width, inner),
                           part("output.dense", inner, width, Role::Down), settings_.activation},
            .norm_first = false};
  }

  const EncoderSettings& settings_;
  const Batch& batch_;
  Quantization quantization_;
  Graph graph_;
  EncoderWeights weights_;
};

}  // namespace

bool is_encoder(const nn::Config& config) { return encoder_family(config) != nullptr; }

bool classifies_sequences(const nn::Config& config) {
  return std::ranges::any_of(config["architectures"].items(), [](const nn::Config& name) {
    return name.text().ends_with("ForSequenceClassification");
  });
}

std::string encoder_types() {
  std::vector<std::string_view> types;
  for (const EncoderFamily& family : encoder_families) types.push_back(family.model_type);
  return fmt::format("{}", fmt::join(types, ", "));
}

Network encoder_network(const nn::Config& config, Wanted wanted) {
  const EncoderSettings settings(config);
  return {settings.width, settings.vocabulary, settings.token_types, settings.max_tokens(),
          [=](const Batch& batch, const WeightPlan& plan) {
            return Encoder(settings, batch, plan).run(wanted);
          }};
}

}  // namespace snell::embed
