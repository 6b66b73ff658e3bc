#include "snell/training.hpp"

#include <cmath>

#include "snell/formats.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

/// Beside the state in a checkpoint, as an i64.
constexpr const char* version_name = "snell.format";
constexpr int64_t checkpoint_version = 1;

std::string described(DType type, const std::vector<int64_t>& shape) {
  return std::string(name_of(type)) + to_string(Shape(shape.begin(), shape.end()));
}

StoredTensor as_stored(const Buffer& buffer) {
  const auto host = std::make_shared<Buffer>(buffer.to_host());
  return {host->dtype(),
          host->shape(),
          {static_cast<const std::byte*>(host->data()), host->bytes()},
          host};
}

void require_range(const std::string& what, double value, double end) {
  if (!(value >= 0 && value < end))
    throw Error(what + " is out of range: " + std::to_string(value));
}

}  // namespace

TrainingState::TrainingState(Device device)
    : device_(std::move(device)),
      buffers_(std::make_shared<Buffers>()),
      originals_(std::make_shared<StateOriginals>()) {}

Buffer TrainingState::buffer(const std::string& name, const Buffer& initial) const {
  if (name.empty() || name == version_name || name == "__metadata__")
    throw Error("TrainingState: '" + name + "' cannot be a name");
  if (const auto found = buffers_->find(name); found != buffers_->end()) {
    const Buffer& own = found->second;
    if (own.dtype() == initial.dtype() && own.shape() == initial.shape()) return own;
    throw Error("TrainingState: '" + name + "' is " + described(own.dtype(), own.shape()) +
                ", not " + described(initial.dtype(), initial.shape()));
  }
  const Buffer copy(initial.dtype(), initial.shape(), device_), host = initial.to_host();
  copy.write(host.data(), host.bytes());
  originals_->add(copy);
  return (*buffers_)[name] = copy;
}

void TrainingState::save(const std::filesystem::path& path) const {
  originals_->write_back();
  std::map<std::string, StoredTensor> tensors;
  tensors[version_name] = as_stored(Buffer(std::vector{checkpoint_version}, {}));
  for (const auto& [name, buffer] : *buffers_) tensors[name] = as_stored(buffer);
  write_safetensors(path, tensors);
}

void TrainingState::load(const std::filesystem::path& path) const {
  if (buffers_->empty())
    throw Error(path.string() + ": there is nothing to load it into; build the graphs first");
  const Checkpoint file(path);
  const auto read = [&](const std::string& name, const Buffer& like) {
    StoredTensor stored = file.get(name, like.shape());
    if (stored.dtype == like.dtype()) return stored;
    throw Error(path.string() + ": '" + name + "' is " + described(stored.dtype, stored.shape) +
                ", not " + described(like.dtype(), like.shape()));
  };
  if (file.contains(version_name)) {
    const Buffer version(DType::I64, {});
    version.write(read(version_name, version).bytes.data(), version.bytes());
    if (const int64_t number = version.values<int64_t>()[0]; number > checkpoint_version) {
      throw Error(path.string() + " has format version " + std::to_string(number) +
                  ": it needs a newer Snell");
    }
  }
  Buffers wanted = *buffers_;
  if (!file.contains(version_name))
    std::erase_if(wanted, [](const auto& entry) { return entry.first.starts_with("optimizer."); });
  for (const auto& [name, buffer] : wanted) read(name, buffer);
  for (const auto& [name, buffer] : wanted) {
    buffer.write(read(name, buffer).bytes.data(), buffer.bytes());
    originals_->copy_again(buffer);
  }
}

Trainer::Trainer(Graph graph, TrainingState state)
    : graph_(std::move(graph)), state_(std::move(state)) {}

Tensor Trainer::variable(const std::string& name, const Buffer& initial) {
  const Buffer buffer = state_.buffer(name, initial);
  if (!variables_.contains(name)) variables_.emplace(name, graph_.state(name, buffer));
  return variables_.at(name);
}

Tensor Trainer::parameter(const std::string& name, const Buffer& initial) {
  if (!is_float(initial.dtype()))
    throw Error("parameter: '" + name + "' is " + described(initial.dtype(), initial.shape()));
  const Tensor value = variable(name, initial);
  return parameters_[name] = value;
}

Tensor Trainer::step() { return variable("optimizer.step", Buffer(DType::I64, {})); }

void Trainer::count_step() {
  if (!counts_) graph_.update(step(), step() + 1);
  counts_ = true;
}

Tensor Trainer::parameter_for(const std::string& name, const Tensor& gradient) const {
  const auto found = parameters_.find(name);
  if (found == parameters_.end()) throw Error("Trainer: there is no parameter '" + name + "'");
  if (gradient.shape() == found->second.shape()) return found->second;
  throw Error("Trainer: '" + name + "' is " + to_string(found->second.shape()) +
              ", and its gradient " + to_string(gradient.shape()));
}

Tensor Trainer::moment(const std::string& name, const std::string& kind) {
  const Buffer& own = state_.buffers().at(name);
  const DType type = own.dtype() == DType::F64 ? DType::F64 : DType::F32;
  return variable("optimizer." + name + "." + kind, Buffer(type, own.shape()));
}

void Trainer::sgd(const Tensors& gradients, const TensorLike& rate, const SgdOptions& options) {
  require_range("sgd: momentum", options.momentum, INFINITY);
  require_range("sgd: weight_decay", options.weight_decay, INFINITY);
  for (const auto& [name, gradient] : gradients) {
    const Tensor value = parameter_for(name, gradient);
    Tensor change = options.weight_decay == 0 ? gradient : gradient + value * options.weight_decay;
    if (options.momentum != 0) {
      const Tensor before = moment(name, "momentum_buffer");
      const Tensor velocity = to(before * options.momentum + change, before.dtype());
      graph_.update(before, velocity);
      change = options.nesterov ? change + velocity * options.momentum : velocity;
    }
    graph_.update(value, to(value - change * rate, value.dtype()));
  }
  count_step();
}

void Trainer::adamw(const Tensors& gradients, const TensorLike& rate, const AdamWOptions& options) {
  const auto& [beta1, beta2, eps, weight_decay] = options;
  require_range("adamw: beta1", beta1, 1);
  require_range("adamw: beta2", beta2, 1);
  require_range("adamw: eps", eps, INFINITY);
  require_range("adamw: weight_decay", weight_decay, INFINITY);
  for (const auto& [name, gradient] : gradients) {
    const Tensor value = parameter_for(name, gradient);
    const Tensor first = moment(name, "exp_avg"), second = moment(name, "exp_avg_sq");
    const DType type = first.dtype();
    const Tensor g = to(gradient, type), wide = to(value, type);
    const Tensor mean = first * beta1 + g * (1 - beta1);
    const Tensor squares = second * beta2 + g * g * (1 - beta2);
    const Tensor count = variable("optimizer." + name + ".step", Buffer(DType::I64, {}));
    // The weight that the steps so far have in such an average.
    const auto weight = [&](double beta) { return -expm1(to(count + 1, type) * std::log(beta)); };
    const Tensor change = mean / weight(beta1) / (sqrt(squares / weight(beta2)) + eps);
    graph_.update(count, count + 1);
    graph_.update(first, mean);
    graph_.update(second, squares);
    graph_.update(value, to(wide - (change + wide * weight_decay) * rate, value.dtype()));
  }
  count_step();
}

Tensor total_norm(const Tensors& gradients) {
  if (gradients.empty()) throw Error("total_norm: there are no gradients");
  Tensor total;
  for (const auto& [name, gradient] : gradients) {
    const Tensor wide = widen(gradient);
    total = total.defined() ? total + sum(wide * wide) : sum(wide * wide);
  }
  return sqrt(total);
}

Tensors clip_grad_norm(const Tensors& gradients, double most) {
  require_range("clip_grad_norm: the norm", most, INFINITY);
  const Tensor scale = minimum(most / (total_norm(gradients) + 1e-6), 1);
  Tensors clipped;
  for (const auto& [name, gradient] : gradients)
    clipped[name] = to(gradient * scale, gradient.dtype());
  return clipped;
}

}  // namespace snell
