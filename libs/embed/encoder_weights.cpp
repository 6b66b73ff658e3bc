#include "embed/encoder_weights.hpp"

#include <fmt/core.h>

#include "models/panels.hpp"

namespace snell::embed {

EncoderWeights::EncoderWeights(Graph graph, const WeightPlan& plan, std::string prefix)
    : graph_(std::move(graph)),
      plan_(plan),
      prefix_(std::move(prefix)),
      maker_(plan.format.dtype, plan.format.for_cpu, plan.device) {}

/// Old checkpoints call a norm's weight and bias gamma and beta.
std::string EncoderWeights::stored_name(const std::string& module, const std::string& part) const {
  for (const char* prefix : {"", prefix_.c_str()}) {
    for (const char* spelling : {part.c_str(), part == "weight" ? "gamma" : "beta"}) {
      std::string name = fmt::format("{}{}.{}", prefix, module, spelling);
      if (plan_.checkpoint->contains(name)) return name;
    }
  }
  return module + "." + part;
}

Tensor EncoderWeights::vector(const std::string& module, const std::string& part, int64_t size) {
  std::vector<double> values(size, part == "weight" ? 1 : 0.01);
  if (plan_.checkpoint) {
    const std::string name = stored_name(module, part);
    values = models::read_vector(plan_.checkpoint->get(name, {size}), name);
  }
  return graph_.constant(Buffer::from_doubles(DType::F32, {size}, values));
}

models::Weight EncoderWeights::matrix(const std::string& module, int64_t rows, int64_t columns,
                                      Quantization format) {
  if (!plan_.checkpoint) return maker_.random({rows, columns}, format);
  const models::StoredWeight stored =
      models::find_weight(*plan_.checkpoint, stored_name(module, "weight"), {rows, columns});
  return maker_.load({&stored, 1}, format);
}

/// A CPU multiplies f32 from panels. Unless a matrix is in panels already, every run first copies
/// it into some, however few tokens it has.
std::optional<Tensor> EncoderWeights::panels(const std::string& module, int64_t rows,
                                             int64_t columns) {
  if (!plan_.checkpoint || !plan_.device.is_cpu() || plan_.format.dtype != DType::F32 ||
      rows % models::panel_rows != 0)
    return std::nullopt;
  const StoredTensor stored = plan_.checkpoint->get(stored_name(module, "weight"), {rows, columns});
  if (stored.dtype != DType::F32) return std::nullopt;
  const Buffer copy(DType::F32, stored.shape);
  copy.write(stored.bytes.data(), stored.bytes.size());
  models::arrange_in_panels(copy, /*run=*/1);
  return models::from_panels(graph_, copy, /*run=*/1);
}

nn::Linear EncoderWeights::linear(const std::string& module, int64_t in, int64_t out,
                                  Quantization format) {
  const auto arranged = format == Quantization::None ? panels(module, out, in) : std::nullopt;
  const Tensor weight =
      arranged ? *arranged : matrix(module, out, in, format).matrix(graph_, plan_.format.dtype);
  const Tensor bias = vector(module, "bias", out);
  // Rounding `x` to a narrower weight's type permits matrix instructions.
  return nn::Linear::custom([=](const Tensor& x) {
    return matmul(widen(to(x, weight.dtype())), transpose(widen(weight), 0, 1)) + bias;
  });
}

nn::LayerNorm EncoderWeights::norm(const std::string& module, int64_t width, double epsilon) {
  const Tensor gain = vector(module, "weight", width);
  return nn::LayerNorm(gain, vector(module, "bias", width), epsilon);
}

Tensor EncoderWeights::look_up(const std::string& module, int64_t rows, int64_t width,
                               const Tensor& ids) {
  return matrix(module, rows, width, Quantization::None).rows(ids);
}

}  // namespace snell::embed
