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
  Tensor attend(int first, int count, std::optional<int64_t> window = {}) const {
    Graph step;
    const nn::Attention attention{.query = {wave(step, {4, 2}, 1)},
                                  .key = {wave(step, {2, 2}, 2)},
                                  .value = {wave(step, {2, 2}, 3)},
                                  .output = {wave(step, {2, 4}, 4)},
                                  .rotary = nn::RotaryEmbedding{tensor(step, F32, {1}, {0.7})},
                                  .window = window};
    return attention(narrow(wave(step, {3, 2}, 0), 0, first, count),
                     arange(step, first, first + count),
                     {step.state("keys", keys), step.state("values", values)});
  }

  Graph graph;
  Tensor x = wave(graph, {2, 4}, 0), w = wave(graph, {3, 4}, 1), g = wave(graph, {4}, 2);
  Tensor positions = tensor(graph, I32, {2}, {3, 1});
  Buffer keys{F32, {1, 5, 2}}, values{F32, {1, 5, 2}};
};

TEST_F(Modules, LinearLayersCastTheirWeights) {
  EXPECT_VALUE(nn::Linear{w, wave(graph, {3}, 5)}(x),
               "f32[2, 3] 0.3126 0.7382 0.5334 0.1415 0.7802 -0.7915");
  EXPECT_VALUE(nn::Linear{w}(to(x, F16)),
               "f16[2, 3] 1.27246 1.01758 0.123474 1.10156 1.06055 -1.20215");
  EXPECT_VALUE(nn::Embedding{w}(positions - 1),
               "f32[2, 4] 0.83 0.31 0.45 0.5 0.84 0.91 -0.96 -0.54");
  nn::GatedMLP mlp{{w}, {wave(graph, {3, 4}, 6)}, {wave(graph, {2, 3}, 7)}};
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
  EXPECT_VALUE(attend(0, 3), "f32[3, 2] 0.098112 -0.941808 0.201359 -0.702907 0.186488 -0.42469");
  EXPECT_VALUE(attend(0, 3, 2),
               "f32[3, 2] 0.098112 -0.941808 0.201359 -0.702907 0.215352 -0.18457");
}

TEST_F(Modules, AttentionSeesWhatEarlierRunsCached) {
  EXPECT_VALUE(attend(0, 2), "f32[2, 2] 0.098112 -0.941808 0.201359 -0.702907");
  EXPECT_VALUE(attend(2, 1), "f32[1, 2] 0.186488 -0.42469");
}

TEST_F(Modules, MistakesNameTheModule) {
  EXPECT_REFUSED(nn::RotaryEmbedding{g}(x, positions),
                 "RotaryEmbedding: the frequencies [4] do not suit [2, 4]");
  EXPECT_REFUSED(nn::Attention{}(x, g, {}),
                 "Attention: the positions [4] are not one for each token of [2, 4]");
  EXPECT_REFUSED(attend(0, 1, 0), "Attention: the window is 0");
  EXPECT_REFUSED(nn::Attention{.query = {w}}(x, positions, {x, x}),
                 "Attention: cannot cut [2, 3] into heads of size 4");
}

}  // namespace
