// Scopes of names, and a checkpoint as their source.
#include "snell/nn/parameters.hpp"

#include <map>

#include "snell/ops/creation.hpp"

namespace snell::nn {
namespace {

Buffer buffer_of(const std::string& name, const StoredTensor& tensor) {
  // 8-bit floats mean nothing without the scales that are stored beside them.
  if (!is_float(tensor.dtype) || size_of(tensor.dtype) < 2) {
    const std::string kind(tensor.blocks == Quantization::None ? name_of(tensor.dtype) : "blocks");
    throw Error(tensor.file.string() + ": tensor '" + name + "' holds " + kind +
                ", but a parameter must be f16, bf16, f32 or f64");
  }
  if (reinterpret_cast<uintptr_t>(tensor.bytes.data()) % size_of(tensor.dtype) == 0)
    return Buffer::wrap(tensor.dtype, tensor.shape, tensor.bytes.data(), tensor.owner);
  Buffer aligned(tensor.dtype, tensor.shape);
  aligned.write(tensor.bytes.data(), tensor.bytes.size());
  return aligned;
}

Parameters::Source constants(Graph graph, const Checkpoint& checkpoint, std::optional<DType> type) {
  if (type && !is_float(*type))
    throw Error("Parameters: the type must be a float, not " + std::string(name_of(*type)));
  return [=](const std::string& name, const std::vector<int64_t>& shape) mutable {
    const Tensor stored = graph.constant(buffer_of(name, checkpoint.get(name, shape)));
    return type ? to(stored, *type) : stored;
  };
}

}  // namespace

struct Parameters::Shared {
  Source source;
  std::map<std::string, Tensor> made;
};

Parameters::Parameters(Source source)
    : shared_(std::make_shared<Shared>(Shared{std::move(source)})) {}

Parameters::Parameters(const Graph& graph, const Checkpoint& checkpoint, std::optional<DType> type)
    : Parameters(constants(graph, checkpoint, type)) {}

Parameters Parameters::operator/(std::string_view part) const {
  Parameters inner = *this;
  if (!part.empty()) inner.prefix_ = name(part) + ".";
  return inner;
}

Parameters Parameters::operator/(int64_t index) const { return *this / std::to_string(index); }

std::string Parameters::name(std::string_view part) const { return prefix_ + std::string(part); }

Tensor Parameters::get(std::string_view part, const std::vector<int64_t>& shape) const {
  const std::string full_name = name(part);
  Tensor& tensor = shared_->made[full_name];
  if (!tensor.defined()) tensor = shared_->source(full_name, shape);
  if (!tensor.defined()) throw Error("Parameters: there is no '" + full_name + "'");
  if (const Shape expected(shape.begin(), shape.end()); tensor.shape() != expected) {
    throw Error("Parameters: '" + full_name + "' has shape " + to_string(tensor.shape()) +
                ", but " + to_string(expected) + " was expected");
  }
  return tensor;
}

}  // namespace snell::nn
