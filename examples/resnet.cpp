// ResNet: prints the five likeliest labels of an image.
//
//   example_resnet microsoft/resnet-50 cat.jpg
#include <cstdio>
#include <snell/nn.hpp>

#include "media/image.hpp"

using namespace snell;

namespace {

int64_t channels_of(const Tensor& x) { return *x.size(1).constant(); }

Tensor conv_norm(const nn::Parameters& p, const Tensor& x, int64_t out, int64_t kernel,
                 int64_t stride = 1) {
  const nn::Conv conv(p / "convolution", channels_of(x), out, {kernel, kernel},
                      {.stride = {stride}, .padding = {kernel / 2}}, /*has_bias=*/false);
  return nn::BatchNorm(p / "normalization", out)(conv(x));
}

Tensor block(const nn::Parameters& p, const Tensor& x, int64_t out, int64_t stride,
             bool is_bottleneck) {
  Tensor y;
  if (is_bottleneck) {
    y = relu(conv_norm(p / "layer" / 0, x, out / 4, 1));
    y = relu(conv_norm(p / "layer" / 1, y, out / 4, 3, stride));
    y = conv_norm(p / "layer" / 2, y, out, 1);
  } else {
    y = conv_norm(p / "layer" / 1, relu(conv_norm(p / "layer" / 0, x, out, 3, stride)), out, 3);
  }
  const bool keeps_shape = channels_of(x) == out && stride == 1;
  return relu(y + (keeps_shape ? x : conv_norm(p / "shortcut", x, out, 1, stride)));
}

/// [batch, 3, height, width] to [batch, features].
Tensor resnet(const nn::Parameters& p, const nn::Config& config, Tensor x) {
  config.expect(R"({"model_type": "resnet", "hidden_act": "relu",
                    "downsample_in_first_stage": false, "downsample_in_bottleneck": false})");
  x = relu(conv_norm(p / "embedder" / "embedder", x, config["embedding_size"].size(), 7, 2));
  x = max_pool(x, {3, 3}, {.stride = {2}, .padding = {1}});
  for (int64_t stage = 0; const nn::Config& depth : config["depths"].items()) {
    for (int64_t i = 0; i < depth.size(); i++) {
      x = block(p / "encoder" / "stages" / stage / "layers" / i, x,
                config["hidden_sizes"][stage].size(), stage > 0 && i == 0 ? 2 : 1,
                config["layer_type"].text() == "bottleneck");
    }
    stage++;
  }
  return mean(x, {2, 3});
}

/// As transformers prepares an image for this model: f32 [1, 3, size, size].
Buffer prepare(Image image, const nn::Config& settings) {
  settings.expect(
      R"({"do_resize": true, "do_rescale": true, "do_normalize": true,
                      "do_center_crop": false, "resample": 3})");
  // Older files give the size as a plain number.
  const nn::Config sizes = settings["size"];
  const int64_t size = (sizes.is_object() ? sizes["shortest_edge"] : sizes).size();
  const double kept = settings["crop_pct"].number(0.875);
  if (kept < 0.1 || kept > 1) settings["crop_pct"].refuse();
  if (size < 384) {
    const auto edge = static_cast<int64_t>(static_cast<double>(size) / kept);
    const int64_t shorter = std::min(image.height, image.width);
    image =
        resize(image, edge * image.height / shorter, edge * image.width / shorter, Filter::Bicubic);
    image = center_crop(image, size);
  } else {
    image = resize(image, size, size, Filter::Bicubic);
  }
  return normalize(image, settings["image_mean"].numbers(), settings["image_std"].numbers());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fputs("usage: example_resnet MODEL IMAGE\n", stderr);
    return 2;
  }
  const Image image = read_image(argv[2]);
  const std::filesystem::path folder = fetch_model(argv[1], ModelFiles::All);
  const nn::Config config(folder / "config.json");
  const Buffer pixels = prepare(image, nn::Config(fetch_file(argv[1], "preprocessor_config.json")));
  const int64_t classes = std::ssize(config["id2label"].items());

  Graph graph;
  const nn::Parameters p(graph, Checkpoint(folder));
  const int64_t size = pixels.shape().back();
  const Tensor features = resnet(p / "resnet", config, graph.input("pixels", {1, 3, size, size}));
  const Tensor logits = nn::Linear(p / "classifier" / 1, channels_of(features), classes)(features);
  const auto [chances, labels] = topk(softmax(logits, -1), std::min<int64_t>(5, classes));
  graph.output("chances", chances);
  graph.output("labels", labels);

  const Buffers results = compile(graph).run({{"pixels", pixels}});
  const std::vector<int64_t> ids = results.at("labels").values<int64_t>();
  for (size_t i = 0; const float chance : results.at("chances").values<float>())
    std::printf("%.5f %s\n", chance, config["id2label"][std::to_string(ids[i++])].text().c_str());
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
