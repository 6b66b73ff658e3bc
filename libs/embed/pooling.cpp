#include "embed/pooling.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace snell::embed {
namespace {

struct ModeName {
  Pooling::Mode mode;
  std::string_view name;
  const char* old_flag;
};

/// In the order in which the modes of the old flags are concatenated.
constexpr std::array<ModeName, 6> mode_names = {{
    {Pooling::Mode::First, "cls", "pooling_mode_cls_token"},
    {Pooling::Mode::Max, "max", "pooling_mode_max_tokens"},
    {Pooling::Mode::Mean, "mean", "pooling_mode_mean_tokens"},
    {Pooling::Mode::SumOverRoot, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {Pooling::Mode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"},
    {Pooling::Mode::Last, "lasttoken", "pooling_mode_lasttoken"},
}};

/// A single name, or a list of them.
std::vector<nn::Config> one_or_several(const nn::Config& setting) try {
  setting.text();
  return {setting};
} catch (const Error&) {
  return setting.items();
}

Tensor pooled(Pooling::Mode mode, const Tensor& states, const Batch& batch) {
  const auto token_at = [&](const Tensor& place) {
    const Shape shape = {states.size(0), 1, states.size(2)};
    return select(gather(states, 1, expand(unsqueeze(place, -1), shape)), 1, 0);
  };
  const Tensor places = arange(states.graph(), states.size(1), DType::I32);
  const Tensor counts = unsqueeze((places >= batch.unpooled) & (places < batch.lengths), -1);
  const auto total = [&](const Tensor& values) { return sum(where(counts, values, 0), 1); };
  const Tensor count = to(batch.lengths - batch.unpooled, DType::F32);
  switch (mode) {
    case Pooling::Mode::First:
      return token_at(batch.unpooled);
    case Pooling::Mode::Last:
      return token_at(batch.lengths - 1);
    case Pooling::Mode::Max:
      return amax(where(counts, states, -INFINITY), 1);
    case Pooling::Mode::Mean:
      return total(states) / count;
    case Pooling::Mode::SumOverRoot:
      return total(states) / sqrt(count);
    default:
      const Tensor weights = unsqueeze(to(places + 1, DType::F32), -1);
      return total(states * weights) / total(weights);
  }
}

}  // namespace

Pooling Pooling::read(const nn::Config& config) {
  std::vector<Mode> modes;
  if (const nn::Config given = config["pooling_mode"]; given.exists()) {
    for (const nn::Config& name : one_or_several(given)) {
      const auto found = std::ranges::find(mode_names, name.text(), &ModeName::name);
      if (found == mode_names.end()) name.refuse();
      modes.push_back(found->mode);
    }
    if (modes.empty() || modes.size() > mode_names.size()) given.refuse();
  } else {
    for (const ModeName& name : mode_names) {
      if (config[name.old_flag].flag(false)) modes.push_back(name.mode);
    }
  }
  if (modes.empty()) modes = {Mode::Mean};
  return {modes, config["include_prompt"].flag(true)};
}

Tensor Pooling::operator()(const Tensor& states, const Batch& batch) const {
  if (needs_only_first()) return select(states, 1, 0);
  std::vector<Tensor> parts;
  for (const Mode mode : modes) parts.push_back(pooled(mode, states, batch));
  return cat(parts, 1);
}

nn::Module torch_activation(const nn::Config& setting, const std::string& fallback) {
  const std::string path = setting.text("torch.nn." + fallback);
  const std::string name = path.starts_with("torch.nn.") ? path.substr(path.rfind('.') + 1) : "";
  if (name == "Identity") return std::identity();
  if (name == "Tanh") return [](const Tensor& x) { return tanh(x); };
  if (name == "Sigmoid") return sigmoid;
  if (name == "ReLU") return relu;
  if (name == "GELU") return nn::GELU();
  if (name == "SiLU") return silu;
  setting.refuse();
}

nn::Module dense_module(const ModelFolder& folder, const std::filesystem::path& subfolder,
                        bool random_weights) {
  const nn::Config config(folder.file(subfolder / "config.json"));
  config.expect(R"({"module_input_name": "sentence_embedding",
                    "module_output_name": "sentence_embedding"})");
  const nn::Module activation = torch_activation(config["activation_function"], "Tanh");
  const int64_t in = config["in_features"].size(), out = config["out_features"].size();
  return [=](const Tensor& x) {
    if (x.size(1) != in) config["in_features"].refuse();
    const auto made_up = [&](const std::string&, const std::vector<int64_t>& shape) {
      const Tensor zero = zeros(x.graph(), {}, DType::I64);
      return (rand(Shape(shape.begin(), shape.end()), zero, zero) - 0.5) / std::sqrt(in);
    };
    const nn::Parameters p =
        random_weights
            ? nn::Parameters(made_up)
            : nn::Parameters(x.graph(), Checkpoint(folder.file(subfolder / "model.safetensors")));
    const Tensor y = activation(nn::Linear(p / "linear", in, out, config["bias"].flag(true))(x));
    if (!config["use_residual"].flag(false)) return y;
    return y + (in == out ? x : nn::Linear(p / "residual", in, out, /*has_bias=*/false)(x));
  };
}

}  // namespace snell::embed
