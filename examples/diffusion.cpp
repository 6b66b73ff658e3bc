// A diffusion model: diffusers' UNet2DModel turns noise into a PNG image, in the steps of DDIM.
//
//   example_diffusion google/ddpm-cifar10-32 out.png [SEED [STEPS]]
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <numbers>
#include <random>
#include <snell/nn.hpp>

#include "media/image.hpp"

using namespace snell;

namespace {

int64_t channels_of(const Tensor& x) { return *x.size(1).constant(); }

/// Predicts the noise in an image, [1, 3, size, size].
struct UNet {
  Tensor norm(const nn::Parameters& p, const Tensor& x) const {
    const int64_t groups = config["norm_num_groups"].size();
    return nn::GroupNorm(p, groups, channels_of(x), config["norm_eps"].number())(x);
  }

  static Tensor conv(const nn::Parameters& p, const Tensor& x, int64_t out, int64_t kernel = 3) {
    return nn::Conv(p, channels_of(x), out, {kernel, kernel}, {.padding = {kernel / 2}})(x);
  }

  Tensor residual(const nn::Parameters& p, const Tensor& x, const Tensor& time, int64_t out) const {
    const Tensor shift = nn::Linear(p / "time_emb_proj", channels_of(time), out)(silu(time));
    Tensor y = conv(p / "conv1", silu(norm(p / "norm1", x)), out) + reshape(shift, {out, 1, 1});
    y = conv(p / "conv2", silu(norm(p / "norm2", y)), out);
    return y + (channels_of(x) == out ? x : conv(p / "conv_shortcut", x, out, 1));
  }

  Tensor attend(const nn::Parameters& p, const Tensor& x) const {
    const int64_t width = channels_of(x);
    const bool old_names = checkpoint.contains(p.name("query.weight"));
    const nn::Attention attention{
        .query = {p / (old_names ? "query" : "to_q"), width, width},
        .key = {p / (old_names ? "key" : "to_k"), width, width},
        .value = {p / (old_names ? "value" : "to_v"), width, width},
        .output = {p / (old_names ? "proj_attn" : "to_out.0"), width, width},
        .heads = width / config["attention_head_dim"].size(width)};
    const Tensor places = transpose(flatten(norm(p / "group_norm", x), 2), 1, 2);
    return x + reshape(transpose(attention(places), 1, 2), x.shape());
  }

  Tensor embed_time(const nn::Parameters& p, const Tensor& step) const {
    const int64_t width = config["block_out_channels"][0].size(), half = width / 2;
    const double decay = -std::log(10000) / (half - config["freq_shift"].number(0));
    const Tensor angles = step * exp(arange(step.graph(), half) * decay);
    const Tensor waves = config["flip_sin_to_cos"].flag(true) ? cat({cos(angles), sin(angles)}, 1)
                                                              : cat({sin(angles), cos(angles)}, 1);
    const int64_t size = config["time_embedding_dim"].size(4 * width);
    return nn::MLP{{p / "linear_1", width, size}, {p / "linear_2", size, size}, silu}(waves);
  }

  static bool has_attention(const nn::Config& type, const std::string& plain) {
    if (type.text() != plain && type.text() != "Attn" + plain) type.refuse();
    return type.text() != plain;
  }

  Tensor operator()(Tensor x, const Tensor& step) const {
    config.expect(R"({"_class_name": "UNet2DModel", "act_fn": "silu", "center_input_sample": false,
        "time_embedding_type": "positional", "resnet_time_scale_shift": "default",
        "downsample_type": "conv", "upsample_type": "conv", "mid_block_scale_factor": 1,
        "attn_norm_num_groups": null, "class_embed_type": null, "num_class_embeds": null})");
    const nn::Parameters model(x.graph(), checkpoint, DType::F32);
    const nn::Config widths = config["block_out_channels"];
    const int64_t levels = std::ssize(widths.items()), depth = config["layers_per_block"].size();
    const Tensor time = embed_time(model / "time_embedding", step);

    std::vector<Tensor> skips = {x = conv(model / "conv_in", x, widths[0].size())};
    for (int64_t level = 0; level < levels; level++) {
      const nn::Parameters p = model / "down_blocks" / level;
      const int64_t width = widths[level].size();
      for (int64_t i = 0; i < depth; i++) {
        x = residual(p / "resnets" / i, x, time, width);
        if (has_attention(config["down_block_types"][level], "DownBlock2D"))
          x = attend(p / "attentions" / i, x);
        skips.push_back(x);
      }
      if (level + 1 == levels) break;
      const int64_t padding = config["downsample_padding"].integer(1);
      const nn::Conv halve(p / "downsamplers.0.conv", width, width, {3, 3},
                           {.stride = {2}, .padding = {padding}});
      skips.push_back(x = halve(padding == 0 ? pad(x, {0, 1, 0, 1}) : x));
    }

    x = residual(model / "mid_block.resnets.0", x, time, channels_of(x));
    if (config["add_attention"].flag(true)) x = attend(model / "mid_block.attentions.0", x);
    x = residual(model / "mid_block.resnets.1", x, time, channels_of(x));

    for (int64_t level = 0; level < levels; level++) {
      const nn::Parameters p = model / "up_blocks" / level;
      const int64_t width = widths[levels - 1 - level].size();
      for (int64_t i = 0; i <= depth; i++) {
        x = residual(p / "resnets" / i, cat({x, skips.back()}, 1), time, width);
        skips.pop_back();
        if (has_attention(config["up_block_types"][level], "UpBlock2D"))
          x = attend(p / "attentions" / i, x);
      }
      if (level + 1 < levels)
        x = conv(p / "upsamplers.0.conv", interpolate(x, {2 * x.size(2), 2 * x.size(3)}), width);
    }
    return conv(model / "conv_out", silu(norm(model / "conv_norm_out", x)), 3);
  }

  nn::Config config;
  Checkpoint checkpoint;
};

/// For each step of training, the share of an image's variance that is not yet noise.
std::vector<float> signal_shares(const nn::Config& schedule) {
  schedule.expect(R"({"beta_schedule": "linear", "trained_betas": null, "clip_sample_range": 1,
      "prediction_type": "epsilon", "thresholding": false, "timestep_spacing": "leading",
      "steps_offset": 0, "set_alpha_to_one": true, "rescale_betas_zero_snr": false})");
  const int64_t count = schedule["num_train_timesteps"].size();
  if (count < 2 || count > 1000000) schedule["num_train_timesteps"].refuse();
  const double first = schedule["beta_start"].number(), last = schedule["beta_end"].number();
  std::vector<float> shares;
  for (double share = 1; std::ssize(shares) < count;)
    shares.push_back(share *= 1 - std::lerp(first, last, shares.size() / (count - 1.0)));
  return shares;
}

/// Standard normal, by Box and Muller, so that a seed gives one image with any C++ library.
Buffer noise(int64_t size, uint32_t seed) {
  std::mt19937 bits(seed);
  std::vector<float> values(3 * size * size);
  for (float& value : values) {
    const double radius = std::sqrt(-2 * std::log((bits() + 0.5) / 0x1p32));
    value = radius * std::cos(2 * std::numbers::pi * bits() / 0x1p32);
  }
  return {values, {1, 3, size, size}};
}

bool parse(std::string_view text, uint32_t& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

int main(int argc, char** argv) try {
  uint32_t seed = 0, steps = 50;
  if (argc < 3 || argc > 5 || (argc > 3 && !parse(argv[3], seed)) ||
      (argc > 4 && !parse(argv[4], steps)) || steps == 0) {
    std::fputs("usage: example_diffusion MODEL PNG [SEED [STEPS]]\n", stderr);
    return 2;
  }
  // A pipeline's save_pretrained() gives each of its parts a folder.
  const auto file = [&](const std::string& part, const std::string& name) {
    const bool nested = std::filesystem::is_directory(argv[1] + ("/" + part));
    return fetch_file(argv[1], nested ? part + "/" + name : name);
  };
  const nn::Config schedule(file("scheduler", "scheduler_config.json"));
  const std::vector<float> shares = signal_shares(schedule);
  if (steps > shares.size())
    throw Error("the model has " + std::to_string(shares.size()) + " steps");
  const UNet unet{nn::Config(file("unet", "config.json")),
                  Checkpoint(file("unet", "diffusion_pytorch_model.safetensors"))};
  const int64_t size = unet.config["sample_size"].size();
  if (size > 4096) unet.config["sample_size"].refuse();

  // One step: guess the clean image, and put back a little less noise than was found.
  Graph graph;
  const Tensor x = graph.input("x", {1, 3, size, size});
  const Tensor now = graph.input("now", {}), next = graph.input("next", {});
  const Tensor found = unet(x, graph.input("step", {1, 1}));
  Tensor clean = (x - sqrt(1 - now) * found) * rsqrt(now);
  if (schedule["clip_sample"].flag(true)) clean = clamp(clean, -1, 1);
  graph.output("x", sqrt(next) * clean + sqrt(1 - next) * found);
  const Program denoise = compile(graph);

  Buffer sample = noise(size, seed);
  const int64_t stride = std::ssize(shares) / steps;
  for (int64_t step = (steps - 1) * stride; step >= 0; step -= stride) {
    sample = denoise
                 .run({{"x", sample},
                       {"step", Buffer(std::vector{static_cast<float>(step)}, {1, 1})},
                       {"now", Buffer(std::vector{shares[step]}, {})},
                       {"next", Buffer(std::vector{step > 0 ? shares[step - stride] : 1}, {})}})
                 .at("x");
  }
  const std::vector<float> planes = sample.values<float>();
  Image image{size, size};
  for (int64_t i = 0; i < 3 * size * size; i++) {
    const float value = planes[i % 3 * size * size + i / 3];
    image.rgb.push_back(std::lround(std::clamp(value + 1, 0.0F, 2.0F) * 127.5));
  }
  write_png(argv[2], image);
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
