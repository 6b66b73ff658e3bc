#include "device_weight.hpp"

#include "panels.hpp"
#include "snell/ops.hpp"

namespace snell::models {

Tensor Weight::values(Graph graph, const std::function<Tensor(const Tensor&)>& pick,
                      std::optional<int64_t> stack) const {
  const auto picked = [&](const std::string& name) {
    const Buffer& part = parts_.at(name);
    if (in_panels_) return pick(from_panels(graph, part, panel_run(name), stack));
    if (!stack) return pick(graph.constant(part));
    const std::vector shape = {*stack, part.shape()[0] / *stack, part.shape()[1]};
    const auto owner = std::make_shared<Buffer>(part);
    const std::optional<Device> gpu = part.device();
    return pick(graph.constant(gpu ? Buffer::wrap(part.dtype(), shape, part.data(), *gpu, owner)
                                   : Buffer::wrap(part.dtype(), shape, part.data(), owner)));
  };
  if (format_ == Quantization::None) return picked("values");
  QuantizedMatrix matrix{format_, {}, block_};
  for (const auto& [name, part] : parts_) matrix.parts[name] = picked(name);
  return dequantize(matrix);
}

Tensor Weight::matrix(Graph& graph, DType compute) const {
  return to(values(graph, std::identity()), compute);
}

Tensor Weight::rows(const Tensor& ids) const {
  const auto pick = [&](const Tensor& part) { return embedding(ids, part); };
  return to(values(ids.graph(), pick), DType::F32);
}

Tensor Weight::matrices(const Tensor& ids, int64_t count, DType compute) const {
  const auto pick = [&](const Tensor& part) { return index_select(part, 0, ids); };
  return to(values(ids.graph(), pick, count), compute);
}

double Weight::bytes() const {
  double total = 0;
  for (const auto& [name, part] : parts_) total += static_cast<double>(part.bytes());
  return total;
}

}  // namespace snell::models
