// The modules, against values that PyTorch gave for the same formulas.
#include "snell/nn.hpp"

#include <gtest/gtest.h>

#include "expectations.hpp"

using namespace snell;
using enum DType;

namespace {

struct Modules : ::testing::Test {
  /// Some of three tokens, through two query heads that share one key head. Every call uses the
  /// same cache.
  Tensor attend(int first, int count, std::optional<int64_t> window = {},
                bool cached = true) const {
    Graph step;
    const nn::Attention attention{.query = nn::Linear(wave(step, {4, 2}, 1)),
                                  .key = nn::Linear(wave(step, {2, 2}, 2)),
                                  .value = nn::Linear(wave(step, {2, 2}, 3)),
                                  .output = nn::Linear(wave(step, {2, 4}, 4)),
                                  .heads = 2,
                                  .rotary = nn::RotaryEmbedding{tensor(step, F32, {1}, {0.7})},
                                  .window = window};
    return attention(narrow(wave(step, {3, 2}, 0), 0, first, count),
                     {.positions = arange(step, first, first + count),
                      .is_causal = !cached,
                      .cache = cached ? std::optional(cache.states(step, "cache")) : std::nullopt});
  }

  Graph graph;
  Tensor x = wave(graph, {2, 4}, 0), w = wave(graph, {3, 4}, 1), g = wave(graph, {4}, 2);
  Tensor positions = tensor(graph, I32, {2}, {3, 1});
  nn::KVCache cache{{1, 5, 2}, "cpu"};
};

TEST_F(Modules, LinearLayersCastTheirWeights) {
  EXPECT_VALUE(nn::Linear{w, wave(graph, {3}, 5)}(x),
               "f32[2, 3] 0.3126 0.7382 0.5334 0.1415 0.7802 -0.7915");
  EXPECT_VALUE(nn::Linear{w}(to(x, F16)),
               "f16[2, 3] 1.27246 1.01758 0.123474 1.10156 1.06055 -1.20215");
  EXPECT_VALUE(nn::Embedding{w}(positions - 1),
               "f32[2, 4] 0.83 0.31 0.45 0.5 0.84 0.91 -0.96 -0.54");
  nn::GatedMLP mlp{nn::Linear(w), nn::Linear(wave(graph, {3, 4}, 6)),
                   nn::Linear(wave(graph, {2, 3}, 7))};
  EXPECT_VALUE(mlp(x), "f32[2, 2] 0.755966 -0.315729 1.35803 -1.21304");
  mlp.activation = relu;
  EXPECT_VALUE(mlp(x), "f32[2, 2] 0.954473 -0.396015 1.9471 -1.69842");
}

TEST_F(Modules, Norms) {
  EXPECT_VALUE(nn::RMSNorm{g, 0.5}(x),
               "f32[2, 4] 0 0.126604 0.229092 -0.44139 -0.264443 -0.0182374 0.27777 0.951954");
  EXPECT_VALUE(nn::RMSNorm{}(x * 1e-3),
               "f32[2, 4] 0 0.719547 -0.651019 0.351208 -0.237108 -0.10629 -0.809439 -0.776734");
  EXPECT_VALUE(
      nn::LayerNorm{g, -g, 0.5}(x),
      "f32[2, 4] -1.03107 -0.0309066 0.548362 0.687762 -0.570811 -0.0599861 0.419155 1.44728");
  EXPECT_VALUE(nn::LayerNorm{}(x),
               "f32[2, 4] -0.207708 1.21658 -1.49635 0.487478 0.780314 1.19648 -1.04042 -0.936377");
}

TEST_F(Modules, RotaryEmbeddingTurnsPairs) {
  const Tensor frequencies = graph.constant(Buffer(nn::rotary_frequencies(4, 100), {2}));
  EXPECT_VALUE(frequencies, "f32[2] 1 0.1");
  EXPECT_VALUE(
      nn::RotaryEmbedding{frequencies}(x, positions),
      "f32[2, 4] 0.107251 0.681319 0.752394 0.639925 0.676369 -0.0345088 -0.778926 -0.958232");
  EXPECT_VALUE(
      nn::RotaryEmbedding{frequencies, 2, true}(x, positions),
      "f32[2, 4] -0.237082 -1.66319 -1.69444 0.334185 -0.0945929 -0.628532 -1.78042 -2.08818");
  EXPECT_VALUE(nn::RotaryEmbedding{narrow(frequencies, 0, 1, 1)}(x, positions),
               "f32[2, 4] -0.248237 0.802483 -0.76 0.41 -0.275573 -0.158302 -0.99 -0.95");
}

TEST_F(Modules, AttentionIsCausal) {
  for (const bool cached : {false, true}) {
    EXPECT_VALUE(attend(0, 3, {}, cached),
                 "f32[3, 2] 0.098112 -0.941808 0.201359 -0.702907 0.186488 -0.42469");
    EXPECT_VALUE(attend(0, 3, 2, cached),
                 "f32[3, 2] 0.098112 -0.941808 0.201359 -0.702907 0.215352 -0.18457");
  }
}

TEST_F(Modules, AttentionSeesWhatEarlierRunsCached) {
  EXPECT_VALUE(attend(0, 2), "f32[2, 2] 0.098112 -0.941808 0.201359 -0.702907");
  EXPECT_VALUE(attend(2, 1), "f32[1, 2] 0.186488 -0.42469");
}

TEST_F(Modules, MistakesNameTheModule) {
  EXPECT_REFUSED(nn::RotaryEmbedding{g}(x, positions),
                 "RotaryEmbedding: the frequencies [4] do not suit [2, 4]");
  const nn::Linear linear(w);
  nn::Attention attention{linear, linear, linear, linear, 2};
  EXPECT_REFUSED(attention(x, {.positions = g}),
                 "Attention: the positions [4] are not one for each token of [2, 4]");
  EXPECT_REFUSED(attend(0, 1, 0), "Attention: the window is 0");
  EXPECT_REFUSED(attention(x), "Attention: cannot cut 3 features into 2 heads");
  attention.window = 2;
  EXPECT_REFUSED(attention(x), "Attention: a window needs causal attention");
}

/// Parameters, inputs and results that record_modules.py had PyTorch write.
struct Recorded : ::testing::Test {
  Tensor stored(const std::string& name) const { return p.get(name, checkpoint.get(name).shape); }

  void expect_as(const std::string& name, const Tensor& result) const {
    SCOPED_TRACE(name);
    ASSERT_EQ(to_string(result.shape()), to_string(stored(name).shape()));
    EXPECT_VALUE(all(abs(result - stored(name)) < 1e-5), "bool[] 1");
  }

  std::string file = SNELL_TEST_DATA "/modules.safetensors";
  Checkpoint checkpoint{file};
  Graph graph;
  nn::Parameters p{graph, checkpoint};
  Tensor x = stored("x"), other = stored("other");  // [2, 4, 6] and [2, 3, 6]
};

TEST_F(Recorded, LayersTakePyTorchsParameters) {
  expect_as("linear.y", nn::Linear(p / "linear", 6, 2)(x));
  expect_as("embedding.y", nn::Embedding(p / "embedding", 4, 2)(arange(graph, 1, 3)));
  expect_as("conv.y",
            nn::Conv(p / "conv", 4, 6, {3}, {.stride = {2}, .padding = {1}, .groups = 2})(x));
  expect_as("transposed.y",
            nn::Conv(p / "transposed", 2, 4, {2, 1}, {.transposed = true, .groups = 2}, false)(x));
  expect_as("layer_norm.y", nn::LayerNorm(p / "layer_norm", 6, 0.1)(x));
  expect_as("rms_norm.y", nn::RMSNorm(p / "rms_norm", 6, 0.1)(x));
  expect_as("batch_norm.y", nn::BatchNorm(p / "batch_norm", 4, 0.1)(x));
  expect_as("group_norm.y", nn::GroupNorm(p / "group_norm", 2, 4, 0.1)(x));
}

TEST_F(Recorded, TransformerLayers) {
  const auto encoder = nn::TransformerBlock::encoder(p / "encoder", 6, 2, {.feedforward = 4});
  expect_as("encoder.y", encoder(x, {.mask = arange(graph, 4) != 2}));
  const auto decoder = nn::TransformerBlock::decoder(
      p / "decoder", 6, 3,
      {.feedforward = 4, .activation = nn::GELU(), .norm_first = true, .has_bias = false});
  const nn::KeysValues memory = decoder.cross_attention->keys_values(other);
  const nn::Context context{.mask = arange(graph, 4, F32), .is_causal = true};
  expect_as("decoder.y", decoder(x, context, memory, arange(graph, 3) != 1));
  EXPECT_REFUSED(decoder(x), "TransformerBlock: cross-attention and a memory need each other");
}

TEST_F(Recorded, ABlockTakesCustomProductsCachesAndNorms) {
  auto block = nn::TransformerBlock::encoder(p / "encoder", 6, 2, {.feedforward = 4});
  // Each doubling is undone by a halving elsewhere.
  const nn::Module twice = [](const Tensor& y) { return y * 2; };
  const nn::Module half = [](const Tensor& y) { return y / 2; };
  const auto doubled = [&](const nn::Module& module) {
    return nn::Linear::custom([=](const Tensor& y) { return twice(module(y)); });
  };
  nn::Attention& attention = block.attention;
  attention.query = doubled(attention.query);
  attention.key = doubled(attention.key);
  attention.value = doubled(attention.value);
  attention.output = doubled(attention.output);
  attention.head_size = 3;
  block.mlp = doubled(block.mlp);
  attention.query_norm = attention.key_norm = half;
  block.after_attention_norm = block.after_mlp_norm = half;
  const auto attend = [&](const Tensor& queries, const nn::KeysValues& cached) {
    const Tensor mixed = scaled_dot_product_attention(queries, cached.keys, cached.values,
                                                      {.mask = arange(graph, 4) != 2});
    return flatten(transpose(mixed, 1, 2), 2);
  };
  expect_as("encoder.y", block(x, {.custom_cache = nn::CustomCache{{}, half, attend}}));
}

TEST_F(Recorded, RecurrentLayers) {
  const nn::LSTM lstm(p / "lstm", 6, 2, {.layers = 2, .batch_first = true, .bidirectional = true});
  const auto [output, state] = lstm(x, {stored("h0"), stored("c0")});
  expect_as("lstm.y", output);
  expect_as("lstm.h", state.hidden);
  expect_as("lstm.c", state.cell);
  const auto both = nn::GRU(p / "gru", 6, 2, {.layers = 2, .bidirectional = true})(x);
  expect_as("gru.y", both.output);
  expect_as("gru.h", both.state);
  const nn::GRU plain(p / "plain_gru", 6, 2, {.has_bias = false});
  expect_as("plain_gru.y", plain(select(x, 0, 0)).output);

  const Tensor step = select(x, 1, 0), h = select(stored("h0"), 0, 0);
  expect_as("lstm_cell.y", nn::LSTMCell(p / "lstm_cell", 6, 2)(step, {h, -h}).hidden);
  expect_as("gru_cell.y", nn::GRUCell(p / "gru_cell", 6, 2)(step, h));

  EXPECT_REFUSED(plain(x, h), "Recurrent: the state must be [1, 4, 2], not [2, 2]");
  EXPECT_REFUSED(plain(zeros(graph, {graph.symbol("n"), 6})),
                 "Recurrent: cannot unroll [n, 6]: it needs two or three axes, and a fixed number "
                 "of steps");
}

TEST_F(Recorded, ErrorsNameTheFileAndTheTensor) {
  EXPECT_REFUSED(nn::RMSNorm(p / "layer" / 3, 6), file + ": has no tensor 'layer.3.weight'");
  EXPECT_REFUSED(nn::Linear(p / "linear", 2, 6),
                 file + ": tensor 'linear.weight' has shape [2, 6], but [6, 2] was expected");
  EXPECT_REFUSED(stored("batch_norm.num_batches_tracked"),
                 file +
                     ": tensor 'batch_norm.num_batches_tracked' holds i64, but a parameter must "
                     "be f16, bf16, f32 or f64");
  EXPECT_REFUSED(p.get("x", {1}), "Parameters: 'x' has shape [2, 4, 6], but [1] was expected");
  EXPECT_EQ(nn::Parameters(graph, checkpoint, BF16).get("x", {2, 4, 6}).dtype(), BF16);
}

TEST_F(Modules, ParametersComeOnceFromAnySource) {
  std::vector<std::string> asked;
  const nn::Parameters p([&](const std::string& name, const std::vector<int64_t>& shape) {
    asked.push_back(name);
    return wave(graph, shape, 1);
  });
  for (int use = 0; use < 2; use++)
    EXPECT_VALUE(nn::Linear(p / "head" / 0, 4, 3, false).weight - w,
                 "f32[3, 4] 0 0 0 0 0 0 0 0 0 0 0 0");
  EXPECT_EQ(asked, std::vector<std::string>{"head.0.weight"});
}

TEST(Config, ReadsSettingsOrSaysWhyNot) {
  const std::string file = SNELL_TEST_DATA "/config.json";
  const nn::Config config(file);
  EXPECT_EQ(config["text"]["sizes"][0].size(), 8);
  EXPECT_EQ(config["text"]["sizes"].numbers(), (std::vector{8.0, 0.0, 0.5}));
  EXPECT_EQ(config["text"].items().size(), 2);
  EXPECT_EQ(config["window"].integer(-1), -1);
  EXPECT_TRUE(config["absent"]["deeper"][2].flag(true));
  config["text"].expect(R"({"act": "relu", "absent": 1})");

  const auto about = [&](const char* complaint) { return file + ": " + complaint; };
  EXPECT_REFUSED(config["window"].size(), about("'window' is missing"));
  EXPECT_REFUSED(config["text"]["sizes"][1].size(),
                 about("'text.sizes[1]' is 0, but must be from 1 to 2147483647"));
  EXPECT_REFUSED(config["text"]["sizes"][2].integer(1),
                 about("'text.sizes[2]' is 0.5, but must be an integer"));
  EXPECT_REFUSED(config[0], about("the top level is an object, but must be a list"));
  EXPECT_REFUSED(config["text"].expect(R"({"act": "gelu"})"),
                 about(R"('text.act' is "relu", but only "gelu" is supported)"));
}

}  // namespace
