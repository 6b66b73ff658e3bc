// A sentence embedder of the BERT kind, as sentence-transformers saves it. Prints each sentence's
// vector on a line, and on stderr how alike each sentence is to the first.
//
//   example_embed sentence-transformers/all-MiniLM-L6-v2 "A dog barks." "The puppy is loud."
#include <cstdio>
#include <snell/nn.hpp>
#include <snell/tokenizer.hpp>

using namespace snell;

namespace {

/// `ids` and `is_token`, which is false for padding, are [sentences, tokens].
Tensor bert(const nn::Parameters& p, const nn::Config& config, const Tensor& ids,
            const Tensor& is_token) {
  config.expect(R"({"model_type": "bert", "hidden_act": "gelu", "is_decoder": false,
                    "position_embedding_type": "absolute"})");
  const int64_t width = config["hidden_size"].size(), inner = config["intermediate_size"].size();
  const auto table = [&](const char* name, const char* rows) {
    return nn::Embedding(p / "embeddings" / name, config[rows].size(), width);
  };
  const auto norm = [&](const nn::Parameters& owner) {
    return nn::LayerNorm(owner / "LayerNorm", width, config["layer_norm_eps"].number());
  };

  Tensor x = table("word_embeddings", "vocab_size")(ids);
  x = x + select(table("token_type_embeddings", "type_vocab_size").weight, 0, 0);
  x = x + narrow(table("position_embeddings", "max_position_embeddings").weight, 0, 0, ids.size(1));
  x = norm(p / "embeddings")(x);
  for (int64_t i = 0; i < config["num_hidden_layers"].size(); i++) {
    const nn::Parameters layer = p / "encoder" / "layer" / i, attention = layer / "attention";
    const nn::TransformerBlock block{
        .attention_norm = norm(attention / "output"),
        .attention = {.query = {attention / "self" / "query", width, width},
                      .key = {attention / "self" / "key", width, width},
                      .value = {attention / "self" / "value", width, width},
                      .output = {attention / "output" / "dense", width, width},
                      .heads = config["num_attention_heads"].size()},
        .mlp_norm = norm(layer / "output"),
        .mlp = nn::MLP{{layer / "intermediate" / "dense", width, inner},
                       {layer / "output" / "dense", inner, width}},
        .norm_first = false};
    x = block(x, {.mask = unsqueeze(unsqueeze(is_token, 1), 1)});
  }
  return x;
}

/// Applies the modules that the model lists after its transformer.
Tensor pool(const char* model, Tensor x, const Tensor& is_token) {
  for (const nn::Config& module : nn::Config(fetch_file(model, "modules.json")).items()) {
    const std::string type = module["type"].text();
    if (type.ends_with(".Pooling")) {
      nn::Config(fetch_file(model, module["path"].text() + "/config.json")).expect(R"({
          "pooling_mode": "mean", "pooling_mode_mean_tokens": true, "pooling_mode_cls_token": false,
          "pooling_mode_max_tokens": false, "pooling_mode_mean_sqrt_len_tokens": false,
          "pooling_mode_weightedmean_tokens": false, "pooling_mode_lasttoken": false})");
      const Tensor counts = to(unsqueeze(is_token, -1), DType::F32);
      x = sum(x * counts, 1) / sum(counts, 1);
    } else if (type.ends_with(".Normalize")) {
      x = normalize(x);
    } else if (!type.ends_with(".Transformer")) {
      module["type"].refuse();
    }
  }
  return x;
}

/// A batch that is padded to its longest sentence. One that is too long keeps its last token,
/// [SEP].
Buffers batch_of(const Tokenizer& tokenizer, std::span<char*> sentences, int64_t limit) {
  std::vector<std::vector<int32_t>> rows;
  std::vector<int32_t> lengths, ids;
  int64_t longest = 0;
  for (const char* sentence : sentences) {
    std::vector<int32_t>& row = rows.emplace_back(tokenizer.encode(sentence));
    if (std::ssize(row) > limit) row.erase(row.begin() + limit - 1, row.end() - 1);
    longest = std::max<int64_t>(longest, lengths.emplace_back(row.size()));
  }
  for (std::vector<int32_t>& row : rows) {
    row.resize(longest);
    ids.insert(ids.end(), row.begin(), row.end());
  }
  return {{"ids", Buffer(ids, {std::ssize(rows), longest})},
          {"lengths", Buffer(lengths, {std::ssize(rows), 1})}};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::fputs("usage: example_embed MODEL SENTENCE...\n", stderr);
    return 2;
  }
  const std::filesystem::path folder = fetch_model(argv[1], ModelFiles::All);
  const nn::Config config(folder / "config.json");
  const nn::Config settings(fetch_file(argv[1], "sentence_bert_config.json"));
  settings.expect(R"({"do_lower_case": false})");
  const int64_t limit = settings["max_seq_length"].size(config["max_position_embeddings"].size());

  // With symbols, one program serves every batch.
  Graph graph;
  const Dim sentences = graph.symbol("sentences", 1, 65536, /*typical=*/4);
  const Dim tokens = graph.symbol("tokens", 1, limit, std::min<int64_t>(limit, 32));
  const Tensor ids = graph.input("ids", {sentences, tokens}, DType::I32);
  const Tensor is_token =
      arange(graph, tokens, DType::I32) < graph.input("lengths", {sentences, 1}, DType::I32);
  const nn::Parameters p(graph, Checkpoint(folder), DType::F32);
  graph.output("vectors", pool(argv[1], bert(p, config, ids, is_token), is_token));

  const std::span texts(argv + 2, argc - 2);
  const Buffers batch = batch_of(Tokenizer(folder / "tokenizer.json"), texts, limit);
  const std::vector<float> values = compile(graph).run(batch).at("vectors").values<float>();
  const size_t width = values.size() / texts.size();
  for (size_t row = 0; row < texts.size(); row++) {
    double product = 0;
    for (size_t i = 0; i < width; i++) {
      std::printf("%.6f%c", values[row * width + i], i + 1 < width ? ' ' : '\n');
      product += values[row * width + i] * values[i];
    }
    std::fprintf(stderr, "%6.3f %s\n", product, texts[row]);
  }
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
