// What the tests of one rank share. They use EXPECT alone: a rank that left early would keep the
// others waiting.
#pragma once

#include <random>

#include "comparison.hpp"
#include "expect_error.hpp"
#include "snell/distributed.hpp"
#include "snell/nn.hpp"

namespace snell::distributed {

/// $SNELL_TEST_DEVICE, else the CPU with one thread.
inline Device rank_device() {
  const char* name = std::getenv("SNELL_TEST_DEVICE");
  return World().device(name ? name : "cpu", 1);
}

inline Buffer noise(const std::vector<int64_t>& shape, unsigned seed, double size = 0.5) {
  std::mt19937 random(seed);
  std::vector<double> values(Buffer(DType::F32, shape).numel());
  for (double& value : values) value = std::uniform_real_distribution(-size, size)(random);
  return Buffer::from_doubles(DType::F32, shape, values);
}

inline Buffer ids_below(int limit, const std::vector<int64_t>& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> ids(Buffer(DType::I32, shape).numel());
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % limit);
  return {ids, shape};
}

/// Building kernels is what takes the time, so most parts are interpreted, except on a GPU or with
/// $SNELL_TEST_COMPILED.
enum class Engine : uint8_t { Interpreter, Compiler };

inline Runner runner_of(Shards& shards, const Graph& graph, Engine engine = Engine::Interpreter) {
  if (engine == Engine::Interpreter && Buffer().is_on(shards.device()) &&
      !std::getenv("SNELL_TEST_COMPILED"))
    return [part = shards.part(graph)](const Buffers& inputs) { return interpret(part, inputs); };
  return [program = shards.compile(graph)](const Buffers& inputs) { return program.run(inputs); };
}

/// A transformer of one block, whose sizes do not divide evenly among the ranks. Its two `layers`
/// are the attention and the MLP.
struct Transformer {
  static constexpr int64_t batch = 5, heads = 3, head_size = 4, width = 10, hidden = 13,
                           vocabulary = 11, layers = 2;
  using Weights = std::function<Tensor(const std::string&, const Buffer&)>;

  Transformer(Graph graph, const Dim& tokens, const Weights& weights) {
    const auto weight = [&](const std::string& name, int64_t rows, int64_t columns) {
      const Tensor w = weights(name, noise({rows, columns}, std::hash<std::string>()(name)));
      return by_name[name] = w;
    };
    ids = graph.input("ids", {batch, tokens}, DType::I32);
    const Tensor embedded = embedding(ids, weight("embedding", vocabulary, width));
    const auto layer = [&](const std::string& name, int64_t in, int64_t out) {
      return nn::Linear(weight(name, out, in));
    };
    constexpr int64_t inner = heads * head_size;
    const nn::TransformerBlock block{
        .attention_norm = nn::RMSNorm(),
        .attention = {layer("query0", width, inner), layer("key0", width, inner),
                      layer("value0", width, inner), layer("out0", inner, width), heads},
        .mlp_norm = nn::RMSNorm(),
        .mlp = nn::MLP{layer("up1", width, hidden), layer("down1", hidden, width), silu}};
    const Tensor x = block(embedded, {.is_causal = true});
    logits = linear(x, weight("head", vocabulary, width));
  }

  /// The heads, the hidden features and the vocabulary.
  std::vector<Split::Axis> tensor_axes(int dimension) const {
    std::vector<Split::Axis> axes;
    for (const char* name : {"embedding", "query0", "up1", "head"})
      axes.push_back({by_name.at(name), 0, {dimension}});
    return axes;
  }

  /// One of each kind, by name, for this many ranks.
  std::map<std::string, Split> splits(int ranks) const {
    const int half = std::max(ranks / 2, 1), two = ranks / half;
    std::map<std::string, Split> all = {
        {"data", {{ranks}, {{ids, 0}}}},
        {"sequence", {{ranks}, {{ids, 1}}}},
        {"tensor", {{ranks}, tensor_axes(0)}},
        {"pipeline", {{}, {{ids, 0, {}, true}}, ranks, 3}},
        {"mesh", {{half, two}, tensor_axes(1)}},
        {"stages of data", {{half}, {{ids, 0, {0}, true}}, two, 2}},
        {"data over split weights", {{ranks}, tensor_axes(0)}},
    };
    for (const char* name : {"mesh", "data over split weights"})
      all[name].axes.insert(all[name].axes.begin(), {ids, 0});
    return all;
  }

  Tensor ids, logits;
  std::map<std::string, Tensor> by_name;
};

}  // namespace snell::distributed
