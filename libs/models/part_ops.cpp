#include "part_ops.hpp"

#include <fmt/core.h>

#include <cfloat>

#include "snell/ops.hpp"

namespace snell::models {

using enum DType;

Tensor product(const Tensor& x, const Tensor& y) {
  return matmul(widen(to(x, y.dtype())), transpose(widen(y), -2, -1));
}

Tensor soft_cap(const Tensor& x, std::optional<double> cap) {
  return cap ? tanh(x * (1 / *cap)) * *cap : x;
}

double greatest_finite(DType type) {
  return type == E4M3 ? 448 : type == F16 ? 0x1.ffcp15 : type == BF16 ? 0x1.fep127 : FLT_MAX;
}

Labelling PartOps::labelling(const char* op, Part part) const {
  const char* name = info(part).label;
  return {graph, {op, is_in_layer(part) ? fmt::format("layers.{}.{}", layer_number, name) : name}};
}

Tensor PartOps::adapted(const Tensor& weight, Part part) {
  const std::optional<Lora>& lora = parameters(part).lora;
  if (!lora) return weight;
  const Tensor change = matmul(graph.constant(lora->b), graph.constant(lora->a));
  return widen(weight) + reshape(change, weight.shape());
}

Tensor PartOps::vector(Part part) {
  return adapted(to(graph.constant(*parameters(part).gain), F32), part);
}

Tensor PartOps::matrix(Part part) {
  return adapted(parameters(part).matrix->matrix(graph, dtype), part);
}

Tensor PartOps::look_up(const Tensor& ids, Part part) {
  const Labelling own = labelling("embedding", part);
  const Tensor rows = parameters(part).matrix->rows(ids);
  const std::optional<Lora>& lora = parameters(part).lora;
  if (!lora) return rows;
  const Tensor picked = embedding(ids, transpose(graph.constant(lora->a), 0, 1));
  return rows + product(picked, graph.constant(lora->b));
}

Tensor PartOps::with_bias(const Tensor& x, Part part) {
  const std::optional<Buffer>& bias = parameters(part).bias;
  return bias ? x + to(graph.constant(*bias), F32) : x;
}

Tensor PartOps::times(const Tensor& x, Part part, const nn::Module& multiply) const {
  // One row gains nothing by it, and the head's and the router's small differences decide tokens.
  const bool rounds = config.fp8_activations && tokens != 1 &&
                      parameters(part).matrix->format() == Quantization::FP8_E4M3 &&
                      is_in_layer(part) && part != Part::Router;
  if (!rounds) return multiply(x);
  const Tensor scale = maximum(amax(abs(x), -1, true), FLT_MIN * 1e3) / greatest_finite(E4M3);
  return multiply(to(x / scale, E4M3)) * scale;
}

Tensor PartOps::times(const Tensor& x, Part part) const {
  return times(x, part, [&](const Tensor& rows) {
    const auto [input, matrix] = parameters(part).matrix->factors(rows, dtype);
    return product(input, matrix);
  });
}

Tensor PartOps::project(const Tensor& x, Part part) {
  const Labelling own = labelling("linear", part);
  const Tensor y = with_bias(times(x, part), part);
  const std::optional<Lora>& lora = parameters(part).lora;
  return lora ? y + product(product(x, graph.constant(lora->a)), graph.constant(lora->b)) : y;
}

Tensor PartOps::project(const Tensor& blocks, const Tensor& ids, Part part) {
  const Labelling own = labelling("linear", part);
  const Tensor y = times(blocks, part, [&](const Tensor& rows) {
    const auto [input, matrices] =
        parameters(part).matrix->factors(rows, ids, config.experts.count, dtype);
    return product(input, matrices);
  });
  const std::optional<Buffer>& biases = parameters(part).bias;
  return biases ? y + unsqueeze(to(index_select(graph.constant(*biases), 0, ids), F32), 1) : y;
}

Tensor PartOps::norm(const Tensor& x, Part part, std::optional<double> epsilon) {
  if (!has(part)) return x;
  const Labelling own = labelling("norm", part);
  const Tensor gain = config.storage.norms_lack_one ? vector(part) + 1 : vector(part);
  const double added = epsilon.value_or(config.norm_epsilon);
  return with_bias(config.centres_norms ? layer_norm(x, gain.shape(), gain, {}, added)
                                        : rms_norm(x, gain.shape(), gain, added),
                   part);
}

nn::Module PartOps::norm(Part part) {
  return [this, part](const Tensor& x) { return norm(x, part); };
}

nn::Linear PartOps::projection(Part part) {
  return nn::Linear::custom([this, part](const Tensor& x) { return project(x, part); });
}

std::vector<nn::Linear> PartOps::projections(Part part, const Shape& sizes) {
  const auto results = std::make_shared<std::vector<Tensor>>();
  std::vector<nn::Linear> all;
  for (size_t i = 0; i < sizes.size(); i++) {
    all.push_back(nn::Linear::custom([=, this](const Tensor& x) {
      if (results->empty()) *results = split_with_sizes(project(x, part), sizes, 1);
      return (*results)[i];
    }));
  }
  return all;
}

nn::Module PartOps::activation() const {
  if (config.activation == Activation::Silu) return silu;
  if (config.activation == Activation::Relu) return relu;
  return nn::GELU{.tanh = config.activation == Activation::TanhGelu};
}

}  // namespace snell::models
