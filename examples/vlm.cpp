// A vision-language model of the Idefics3 kind: answers a question about an image. It looks at the
// image as one square, as transformers does with do_resize and do_image_splitting off.
//
//   example_vlm HuggingFaceTB/SmolVLM-256M-Instruct cat.jpg "What is in this picture?"
#include <cstdio>
#include <snell/chat_template.hpp>
#include <snell/nn.hpp>
#include <snell/tokenizer.hpp>

#include "llama.hpp"
#include "media/image.hpp"

using namespace snell;

namespace {

/// SigLIP: [1, 3, size, size] to [rows, columns, width], a vector for each patch.
Tensor see(const nn::Parameters& p, const nn::Config& config, const Tensor& pixels) {
  config.expect(R"({"hidden_act": "gelu_pytorch_tanh"})");
  const int64_t width = config["hidden_size"].size(), inner = config["intermediate_size"].size();
  const int64_t patch = config["patch_size"].size(), side = config["image_size"].size() / patch;
  const double eps = config["layer_norm_eps"].number(1e-6);
  const nn::Conv patches(p / "embeddings.patch_embedding", 3, width, {patch, patch},
                         {.stride = {patch}});
  const nn::Embedding places(p / "embeddings.position_embedding", side * side, width);
  Tensor x = transpose(reshape(patches(pixels), {width, -1}), 0, 1) + places.weight;
  for (int64_t i = 0; i < config["num_hidden_layers"].size(); i++) {
    const nn::Parameters layer = p / "encoder.layers" / i, attention = layer / "self_attn";
    x = nn::TransformerBlock{.attention_norm = nn::LayerNorm(layer / "layer_norm1", width, eps),
                             .attention = {.query = {attention / "q_proj", width, width},
                                           .key = {attention / "k_proj", width, width},
                                           .value = {attention / "v_proj", width, width},
                                           .output = {attention / "out_proj", width, width},
                                           .heads = config["num_attention_heads"].size()},
                             .mlp_norm = nn::LayerNorm(layer / "layer_norm2", width, eps),
                             .mlp = nn::MLP{{layer / "mlp.fc1", width, inner},
                                            {layer / "mlp.fc2", inner, width},
                                            nn::GELU{.tanh = true}}}(x);
  }
  return unflatten(nn::LayerNorm(p / "post_layernorm", width, eps)(x), 0, {side, side});
}

/// Each square of `scale` × `scale` patches becomes one token of the language model.
Tensor connect(const nn::Parameters& p, const Tensor& patches, int64_t scale, int64_t width) {
  const Tensor squares = unflatten(unflatten(patches, 1, {-1, scale}), 0, {-1, scale});
  const Tensor tokens = flatten(flatten(transpose(squares, 1, 2), 2), 0, 1);
  return nn::Linear(p / "modality_projection.proj", *tokens.size(1).constant(), width,
                    false)(tokens);
}

/// A Llama, which takes vectors in place of tokens. The programs that it makes share its caches.
struct Llama {
  nn::Embedding words(const nn::Parameters& p) const {
    return {p / "model.text_model.embed_tokens", config["vocab_size"].size(), width};
  }

  /// A program that reads `x`, [tokens, width], and gives the likeliest token after it.
  Program compile_next(const nn::Parameters& model, Tensor x, const Tensor& positions) {
    Graph graph = x.graph();
    const auto blocks = llama_blocks(graph, model / "model.text_model.layers", config);
    const int64_t heads = config["num_attention_heads"].size();
    const int64_t kv_heads = config["num_key_value_heads"].size(heads);
    const int64_t size = config["head_dim"].size(width / heads);
    const double eps = config["rms_norm_eps"].number(1e-6);
    for (int64_t i = 0; i < std::ssize(blocks); i++) {
      if (i == std::ssize(caches)) caches.push_back({{kv_heads, context, size}, device});
      x = blocks[i](x,
                    {.positions = positions, .cache = caches[i].states(graph, std::to_string(i))});
    }
    x = nn::RMSNorm(model / "model.text_model.norm", width, eps)(slice(x, 0, -1));
    x = nn::Linear(model / "lm_head", width, config["vocab_size"].size(), false)(x);
    const auto [best, token] = max(log_softmax(x, -1), -1);
    graph.output("log_probability", best);
    graph.output("token", token);
    return compile(graph, {.device = device});
  }

  nn::Config config;
  int64_t width = config["hidden_size"].size();
  int64_t context = std::min<int64_t>(config["max_position_embeddings"].size(), 1024);
  Device device{};
  std::vector<nn::KVCache> caches{};
};

/// The text that goes before the image, and the text that goes after it.
std::pair<std::string, std::string> prompt_around(const std::filesystem::path& folder,
                                                  const std::string& question) {
  const std::optional<ChatTemplate> chat = ChatTemplate::load(folder);
  std::string text = !chat ? "" : chat->render_json(R"({"add_generation_prompt": true, "messages": [
      {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "<question>"}]}]})");
  const size_t image = text.find("<image>"), asked = text.find("<question>", image);
  if (asked == std::string::npos)
    throw Error(folder.string() + ": has no chat template for images");
  text.replace(asked, std::string_view("<question>").size(), question);
  const std::string fence = "<fake_token_around_image>";
  return {text.substr(0, image) + fence + "<global-img>",
          fence + text.substr(image + std::string_view("<image>").size())};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::fputs("usage: example_vlm MODEL IMAGE QUESTION\n", stderr);
    return 2;
  }
  const Image image = read_image(argv[2]);
  const std::filesystem::path folder = fetch_model(argv[1], ModelFiles::All);
  const nn::Config config(folder / "config.json");
  config.expect(R"({"model_type": "idefics3", "tie_word_embeddings": false})");
  const nn::Config settings(fetch_file(argv[1], "preprocessor_config.json"));
  settings.expect(R"({"do_rescale": true, "do_normalize": true, "resample": 1})");
  const int64_t size = config["vision_config"]["image_size"].size();
  const Buffer pixels =
      normalize(resize(image, size, size, Filter::Lanczos), settings["image_mean"].numbers(),
                settings["image_std"].numbers());
  const int64_t eos = nn::Config(folder / "generation_config.json")["eos_token_id"].integer();
  const Tokenizer tokenizer(folder / "tokenizer.json");
  const auto [opening, rest] = prompt_around(folder, argv[3]);
  const std::vector<int32_t> before = tokenizer.encode(opening, false);
  const std::vector<int32_t> after = tokenizer.encode(rest, false);
  const Checkpoint checkpoint(folder);
  Llama llama{config["text_config"]};

  // One program reads the image and the prompt.
  Graph first;
  const nn::Parameters p(first, checkpoint, DType::F32);
  const Tensor patches = see(p / "model.vision_model", config["vision_config"],
                             first.input("pixels", {1, 3, size, size}));
  const Tensor seen =
      connect(p / "model.connector", patches, config["scale_factor"].size(), llama.width);
  int64_t position = std::ssize(before) + *seen.size(0).constant() + std::ssize(after);
  if (position > llama.context) {
    throw Error("the prompt has " + std::to_string(position) + " tokens, but the context holds " +
                std::to_string(llama.context));
  }
  const Dim length = first.symbol("length", 1, llama.context, /*typical=*/16);
  const Tensor prompt = cat({llama.words(p)(first.constant({before, {std::ssize(before)}})), seen,
                             llama.words(p)(first.input("after", {length}, DType::I32))});
  Buffers results = llama.compile_next(p, prompt, /*positions=*/{})
                        .run({{"pixels", pixels}, {"after", Buffer(after, {std::ssize(after)})}});

  // Another takes one token at a time.
  Graph later;
  const nn::Parameters q(later, checkpoint, DType::F32);
  const Tensor word = llama.words(q)(later.input("token", {1}, DType::I64));
  const Program step = llama.compile_next(q, word, later.input("position", {1}, DType::I32));
  TextStream stream(tokenizer);
  double log_probability = 0;
  for (;; position++) {
    const int64_t token = results.at("token").values<int64_t>()[0];
    log_probability += results.at("log_probability").values<float>()[0];
    if (token == eos) break;
    std::fputs(stream.push(static_cast<int32_t>(token)).c_str(), stdout);
    std::fflush(stdout);
    if (position == llama.context) break;
    results = step.run({{"token", results.at("token")},
                        {"position", Buffer(std::vector{static_cast<int32_t>(position)}, {1})}});
  }
  std::puts(stream.finish().c_str());
  std::fprintf(stderr, "log-probability %.5f\n", log_probability);
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
