// Whisper: transcribes a WAV file, 30 seconds at a time, in the language that it hears.
//
//   example_whisper openai/whisper-tiny speech.wav
#include <cmath>
#include <cstdio>
#include <numbers>
#include <snell/nn.hpp>
#include <snell/tokenizer.hpp>

#include "media/wav.hpp"

using namespace snell;

namespace {

constexpr int64_t rate = 16000, window = 400, hop = 160;

/// [samples] to [bins, frames]. What does not depend on the samples is computed once, at load.
Tensor log_mel(const Tensor& samples, int64_t bins) {
  const Graph graph = samples.graph();
  constexpr double turn = 2 * std::numbers::pi / window;
  const Tensor time = arange(graph, window, DType::I32);
  const Tensor tone = arange(graph, window / 2 + 1, DType::I32);
  const Tensor angles = unsqueeze(tone, 1) * time % window * turn;
  const Tensor hann = 0.5 - 0.5 * cos(time * turn);
  const Tensor padded = pad(samples, {window / 2, window / 2}, PadMode::Reflect);
  const Tensor frames = slice(unfold(padded, 0, window, hop), 0, 0, -1);
  const Tensor power =
      square(linear(frames, hann * cos(angles))) + square(linear(frames, hann * sin(angles)));

  // Triangles of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic above.
  const double growth = std::log(6.4) / 27;
  const Tensor mels = linspace(graph, 0, 15 + std::log(8.0) / growth, bins + 2);
  const Tensor edges = where(mels < 15, mels * (200.0 / 3), 1000 * exp((mels - 15) * growth));
  const auto edge = [&](int first) { return unsqueeze(narrow(edges, 0, first, bins), 1); };
  const Tensor low = edge(0), peak = edge(1), high = edge(2), hertz = tone * (rate / window);
  const Tensor slopes = minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak));
  const Tensor level = log10(clamp(linear(relu(slopes) * 2 / (high - low), power), 1e-10));
  return (maximum(level, amax(level) - 8) + 4) / 4;
}

/// The layers of `side`, which is "encoder" or "decoder".
std::vector<nn::TransformerBlock> blocks(const nn::Parameters& model, const nn::Config& config,
                                         const std::string& side) {
  const int64_t width = config["d_model"].size(), inner = config[side + "_ffn_dim"].size();
  const auto attention = [&](const nn::Parameters& p) {
    return nn::Attention{.query = {p / "q_proj", width, width},
                         .key = {p / "k_proj", width, width, /*has_bias=*/false},
                         .value = {p / "v_proj", width, width},
                         .output = {p / "out_proj", width, width},
                         .heads = config[side + "_attention_heads"].size()};
  };
  std::vector<nn::TransformerBlock> layers;
  for (int64_t i = 0; i < config[side + "_layers"].size(); i++) {
    const nn::Parameters p = model / side / "layers" / i;
    layers.push_back({.attention_norm = nn::LayerNorm(p / "self_attn_layer_norm", width),
                      .attention = attention(p / "self_attn"),
                      .mlp_norm = nn::LayerNorm(p / "final_layer_norm", width),
                      .mlp = nn::MLP{{p / "fc1", width, inner}, {p / "fc2", inner, width}}});
    if (side == "encoder") continue;
    layers.back().cross_norm = nn::LayerNorm(p / "encoder_attn_layer_norm", width);
    layers.back().cross_attention = attention(p / "encoder_attn");
  }
  return layers;
}

/// Two programs that share state: `listen` leaves the keys and values that `step` attends to.
struct Whisper {
  Whisper(const Checkpoint& checkpoint, const nn::Config& config)
      : sounds(config["max_source_positions"].size()),
        context(config["max_target_positions"].size()),
        vocabulary(config["vocab_size"].size()) {
    config.expect(R"({"model_type": "whisper", "activation_function": "gelu",
                      "scale_embedding": false, "tie_word_embeddings": true})");
    const int64_t width = config["d_model"].size(), bins = config["num_mel_bins"].size();
    const int64_t heads = config["decoder_attention_heads"].size();
    const Device device;
    Graph encoder, decoder;
    const nn::Parameters e = nn::Parameters(encoder, checkpoint, DType::F32) / "model";
    const nn::Parameters d = nn::Parameters(decoder, checkpoint, DType::F32) / "model";

    Tensor x = log_mel(encoder.input("samples", {samples()}), bins);
    x = gelu(nn::Conv(e / "encoder.conv1", bins, width, {3}, {.padding = {1}})(x));
    x = gelu(nn::Conv(e / "encoder.conv2", width, width, {3}, {.stride = {2}, .padding = {1}})(x));
    x = transpose(x, 0, 1) + nn::Embedding(e / "encoder.embed_positions", sounds, width).weight;
    for (const nn::TransformerBlock& block : blocks(e, config, "encoder")) x = block(x);
    x = nn::LayerNorm(e / "encoder.layer_norm", width)(x);
    std::vector<nn::KVCache> heard;
    for (const nn::TransformerBlock& block : blocks(e, config, "decoder")) {
      heard.push_back({{heads, sounds, width / heads}, device});
      const nn::KeysValues state = heard.back().states(encoder, std::to_string(heard.size()));
      const nn::KeysValues memory = block.cross_attention->keys_values(x);
      encoder.update(state.keys, memory.keys);
      encoder.update(state.values, memory.values);
    }

    const Tensor position = decoder.input("position", {1}, DType::I32);
    const nn::Embedding words(d / "decoder.embed_tokens", vocabulary, width);
    x = words(decoder.input("token", {1}, DType::I32));
    x = x + nn::Embedding(d / "decoder.embed_positions", context, width)(position);
    for (size_t i = 0; const nn::TransformerBlock& block : blocks(d, config, "decoder")) {
      const nn::KVCache said({heads, context, width / heads}, device);
      const std::string layer = std::to_string(i);
      x = block(x, {.positions = position, .cache = said.states(decoder, "said" + layer)},
                heard[i++].states(decoder, "heard" + layer));
    }
    x = linear(nn::LayerNorm(d / "decoder.layer_norm", width)(x), words.weight);
    const auto [best, token] = max(log_softmax(x + decoder.input("bias", {vocabulary}), -1), -1);
    decoder.output("log_probability", best);
    decoder.output("token", token);
    listen = compile(encoder, {.device = device});
    step = compile(decoder, {.device = device});
  }

  int64_t samples() const { return sounds * 2 * hop; }

  /// A bias on the logits that allows only the listed tokens, or only the others.
  Buffer bias(bool allow, const std::vector<nn::Config>& lists) const {
    std::vector<float> values(vocabulary, allow ? -INFINITY : 0);
    for (const nn::Config& list : lists) {
      for (const nn::Config& id : list.items()) {
        if (id.integer() < 0 || id.integer() >= vocabulary) id.refuse();
        values[id.integer()] = allow ? 0 : -INFINITY;
      }
    }
    return Buffer(values, {vocabulary}).to(step.device());
  }

  /// The likeliest token after token `at` of `ids`, and its log-probability.
  std::pair<int32_t, float> next(const std::vector<int32_t>& ids, int32_t at,
                                 const Buffer& bias) const {
    const Buffers results = step.run({{"token", Buffer(std::vector{ids[at]}, {1})},
                                      {"position", Buffer(std::vector{at}, {1})},
                                      {"bias", bias}});
    return {results.at("token").values<int64_t>()[0],
            results.at("log_probability").values<float>()[0]};
  }

  int64_t sounds, context, vocabulary;
  Program listen, step;
};

/// The tokens of what was last listened to.
std::vector<int32_t> transcribe(const Whisper& model, const nn::Config& rules,
                                double& log_probability) {
  const Buffer first =
      model.bias(false, {rules["suppress_tokens"], rules["begin_suppress_tokens"]});
  const Buffer later = model.bias(false, {rules["suppress_tokens"]});
  std::vector<int32_t> ids(1, rules["decoder_start_token_id"].integer());
  if (rules["is_multilingual"].flag()) {
    ids.push_back(model.next(ids, 0, model.bias(true, {rules["lang_to_id"]})).first);
    ids.push_back(rules["task_to_id"]["transcribe"].integer());
  }
  ids.push_back(rules["no_timestamps_token_id"].integer());
  const int64_t prompt = std::ssize(ids);
  for (int32_t at = 0; std::ssize(ids) < model.context; at++) {
    const auto [token, score] = model.next(ids, at, at < prompt ? first : later);
    if (at + 1 < prompt) continue;
    log_probability += score;
    if (token == rules["eos_token_id"].integer()) break;
    ids.push_back(token);
  }
  return {ids.begin() + prompt, ids.end()};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fputs("usage: example_whisper MODEL WAV\n", stderr);
    return 2;
  }
  std::vector<float> sound = read_wav(argv[2], rate);
  const std::filesystem::path folder = fetch_model(argv[1], ModelFiles::All);
  nn::Config(fetch_file(argv[1], "preprocessor_config.json"))
      .expect(R"({"sampling_rate": 16000, "n_fft": 400, "hop_length": 160, "dither": 0})");
  const nn::Config rules(folder / "generation_config.json");
  const Tokenizer tokenizer(folder / "tokenizer.json");
  const Whisper model{Checkpoint(folder), nn::Config(folder / "config.json")};

  const int64_t piece = model.samples();
  sound.resize((sound.size() + piece - 1) / piece * piece);
  double log_probability = 0;
  for (size_t start = 0; start < sound.size(); start += piece) {
    model.listen.run({{"samples", Buffer::wrap(DType::F32, {piece}, &sound[start])}});
    std::puts(tokenizer.decode(transcribe(model, rules, log_probability)).c_str());
  }
  std::fprintf(stderr, "log-probability %.5f\n", log_probability);
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
