#include "device_weight.hpp"

#include "panels.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

/// An index that is clamped is not checked on every run.
Tensor column_indices(Graph graph, const Buffer& indices) {
  return minimum(to(graph.constant(indices), DType::U32), indices.shape()[1] - 1);
}

Tensor inverse_orders(const Graph& graph, const Buffer& orders) {
  const std::vector<int32_t> columns = orders.values<int32_t>();
  const int64_t width = orders.shape()[1];
  std::vector<int32_t> places(columns.size());
  for (int64_t at = 0; at < std::ssize(columns); at++)
    places[at - at % width + columns[at]] = static_cast<int32_t>(at % width);
  return column_indices(graph, Buffer(places, orders.shape()));
}

}  // namespace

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
  const Tensor held = values(graph, std::identity());
  if (!orders_) return to(held, compute);
  const Tensor stacked = unflatten(held, 0, {orders_->shape()[0], -1});
  const Tensor places = expand(unsqueeze(inverse_orders(graph, *orders_), 1), stacked.shape());
  return to(flatten(gather(stacked, 2, places), 0, 1), compute);
}

Tensor Weight::rows(const Tensor& ids) const {
  const auto pick = [&](const Tensor& part) { return embedding(ids, part); };
  const Tensor held = to(values(ids.graph(), pick), DType::F32);
  return orders_ ? index_select(held, -1, flatten(inverse_orders(ids.graph(), *orders_))) : held;
}

Weight::Factors Weight::factors(const Tensor& x, DType compute) const {
  Graph graph = x.graph();
  return {orders_ ? index_select(x, -1, flatten(column_indices(graph, *orders_))) : x,
          to(values(graph, std::identity()), compute)};
}

Weight::Factors Weight::factors(const Tensor& x, const Tensor& ids, int64_t count,
                                DType compute) const {
  const auto pick = [&](const Tensor& part) { return index_select(part, 0, ids); };
  const Tensor matrices = to(values(ids.graph(), pick, count), compute);
  if (!orders_) return {x, matrices};
  const Tensor orders = unsqueeze(pick(column_indices(ids.graph(), *orders_)), 1);
  return {gather(x, 2, expand(orders, x.shape())), matrices};
}

double Weight::bytes() const {
  double total = 0;
  for (const auto& [name, part] : parts_) total += static_cast<double>(part.bytes());
  return total;
}

}  // namespace snell::models
