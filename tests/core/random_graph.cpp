// The frame of a random graph: its symbols, data and outputs. The ops are in random_ops.cpp.
#include <algorithm>
#include <cmath>

#include "graph/node.hpp"
#include "random_builder.hpp"

using namespace snell;
using Kind = RandomData::Kind;

namespace {

bool is_constant(const Shape& shape) {
  return std::all_of(shape.begin(), shape.end(), [](const Dim& d) { return d.constant(); });
}

double greatest_integer(DType type) {
  return type == DType::Bool ? 1 : std::ldexp(1, 8 * static_cast<int>(size_of(type)));
}

RandomValue drawn(const Tensor& tensor, Kind kind) {
  if (is_float(tensor.dtype())) return {tensor, 2, kind == Kind::Small ? 0.25 : 0x1p-80};
  return {tensor, std::min(greatest_integer(tensor.dtype()), kind == Kind::Small ? 8 : 0x1p64), 1};
}

}  // namespace

Buffer RandomData::draw(uint64_t seed, const std::vector<int64_t>& symbols) const {
  Dice dice(seed);
  const int64_t last_index =
      std::min<int64_t>(evaluate(limit, symbols) - 1, size_of(type) == 1 ? 127 : 32767);
  const auto element = [&]() -> Scalar {
    if (kind == Kind::Index) return {dice.between(0, last_index)};
    if (type == DType::Bool) return {dice.chance(0.6)};
    if (kind == Kind::Any && is_float(type)) return Scalar::from_real(dice.real(-2, 2));
    if (kind == Kind::Any) return {static_cast<int64_t>(dice.bits())};
    const int64_t small = dice.between(is_signed(type) ? -8 : 0, 8);
    return is_float(type) ? Scalar::from_real(static_cast<double>(small) / 4) : Scalar{small};
  };
  Buffer buffer(type, evaluate(shape, symbols));
  for (int64_t i = 0, count = buffer.numel(); i < count; i++)
    write_element(type, buffer.data(), i, element());
  return buffer;
}

std::vector<int64_t> RandomGraph::symbols(uint64_t draw) const {
  std::vector<int64_t> values;
  for (const auto& [low, high] : symbol_ranges) {
    // No range's length is a multiple of 11, so neighbouring draws differ.
    const uint64_t step = hash_of(seed, values.size()) % 1000 + 11 * draw;
    const int64_t inner = low + static_cast<int64_t>(step % (high - low + 1));
    values.push_back(draw == 2 ? low : draw == 3 ? high : inner);
  }
  return values;
}

Buffers RandomGraph::inputs(uint64_t draw) const {
  Buffers buffers;
  for (const auto& [name, data] : input_data)
    buffers[name] = data.draw(hash_of(seed, draw, hash_text(name)), symbols(draw));
  return buffers;
}

void RandomGraph::reset_state(uint64_t draw) const {
  for (const auto& [name, data] : state_data) {
    const Buffer values = data.draw(hash_of(seed, draw, hash_text(name)), {});
    state.at(name).write(values.data(), values.bytes());
  }
}

RandomValue computed(const Tensor& tensor, double bound, double grid) {
  using enum DType;
  const DType type = tensor.dtype();
  if (!is_float(type)) return {tensor, greatest_integer(type), 1};
  const int digits = type == F16 ? 11 : type == BF16 ? 8 : type == F32 ? 24 : 53;
  const bool holds = grid >= 0x1p-14 && bound <= std::ldexp(grid, digits);
  return {tensor, bound, holds ? grid : 0};
}

RandomValue tamed(const RandomValue& x) {
  if (!is_float(x.type()) || x.bound <= 4) return x;
  const double scale = std::exp2(-std::ceil(std::log2(x.bound / 4)));
  return computed(x.tensor * scale, x.bound * scale, x.grid * scale);
}

RandomValue converted(const RandomValue& x, DType type) {
  if (x.type() == type) return x;
  if (is_float(x.type()) && is_integer(type)) {
    // A float that the integer type cannot hold has no defined cast.
    const Tensor small = tamed(x).tensor;
    return {to(is_signed(type) ? small : abs(small), type), 4, 1};
  }
  if (is_float(type) && !is_float(x.type()) && x.bound > 256)
    return computed(to(x.tensor % 13, type), 13, 1);
  return computed(to(x.tensor, type), x.bound, x.grid);
}

RandomBuilder::RandomBuilder(uint64_t seed, std::optional<Device> device)
    : dice(seed), device_(std::move(device)) {
  result_.seed = seed;
  for (int count = dice.pick({0, 0, 1, 1, 2}); count > 0; count--) {
    const int64_t low = dice.pick({0, 1, 1, 1, 3});
    const int64_t high = dice.pick({9, 20, 40, 70});
    const int64_t limit = dice.chance(0.25) ? unbounded : high;
    const std::string name = symbols_.empty() ? "n" : "m";
    symbols_.push_back(result_.graph.symbol(name, low, limit, dice.between(low + 1, high)));
    result_.symbol_ranges.emplace_back(low, high);
  }
}

int64_t RandomBuilder::largest(const Dim& size) const { return evaluate(size, result_.symbols(3)); }

Dim RandomBuilder::size(int64_t limit) {
  for (int attempt = 0; attempt < 8; attempt++) {
    Dim extent = dice.chance(0.5) ? dice.pick({1, 2, 3, 5, 7, 17, 33, 70, 131})
                                  : dice.pick({4, 8, 16, 16, 32, 32, 48, 64, 128, 256});
    if (dice.chance(0.01)) extent = 0;
    if (!symbols_.empty() && dice.chance(0.35)) {
      const Dim n = symbols_[dice.below(std::ssize(symbols_))];
      extent = dice.pick({n, n, n, n + 3, 2 * n, 2 * n + 1, 16 * n});
    }
    if (largest(extent) <= limit) return extent;
  }
  return 1;
}

DType RandomBuilder::float_type() {
  using enum DType;
  return dice.pick({F32, F32, F32, F32, F16, BF16, F64});
}

DType RandomBuilder::any_type() {
  return dice.chance(0.65) ? float_type() : static_cast<DType>(dice.below(9));
}

Tensor RandomBuilder::input(const RandomData& data) {
  const std::string name = fmt::format("x{}", result_.input_data.size());
  result_.input_data.emplace(name, data);
  return result_.graph.input(name, data.shape, data.type);
}

RandomValue RandomBuilder::fresh(const Shape& shape, DType type) {
  const RandomData data{dice.chance(0.7) ? Kind::Small : Kind::Any, type, shape};
  if (is_constant(shape) && !values_.empty() && dice.chance(0.25))
    return drawn(result_.graph.constant(data.draw(dice.bits(), {})), data.kind);
  return drawn(input(data), data.kind);
}

RandomValue RandomBuilder::other(const Shape& shape, DType type) {
  for (size_t index = 0; index < values_.size(); index++) {
    const Tensor& candidate = values_[index].tensor;
    if (candidate.shape() == shape && candidate.dtype() == type && dice.chance(0.4))
      return tamed(take(index));
  }
  if (shape.size() < 2 || dice.chance(0.7)) return fresh(shape, type);
  Shape swapped = shape;
  std::swap(swapped.end()[-1], swapped.end()[-2]);
  const RandomValue stored = fresh(swapped, type);
  return stored.moved(transpose(stored.tensor, -1, -2));
}

RandomValue RandomBuilder::partner(Shape shape, DType type) {
  if (dice.chance(0.5)) return other(shape, type);
  for (Dim& extent : shape) {
    if (dice.chance(0.4)) extent = 1;
  }
  if (!shape.empty() && dice.chance(0.3)) shape.erase(shape.begin());
  return other(shape, type);
}

Tensor RandomBuilder::indices(const Shape& shape, const Dim& limit) {
  using enum DType;
  const DType type = dice.pick({I64, I64, I32, I32, I32, U8, I8, I16, U16, U32, U64});
  if (dice.chance(0.7)) return input({Kind::Index, type, shape, limit});
  return remainder(to(other(shape, type).tensor, I64), limit);
}

RandomValue RandomBuilder::state(const Shape& shape, DType type) {
  const std::string name = fmt::format("s{}", result_.state.size());
  const std::vector<int64_t> sizes = evaluate(shape, {});
  result_.state[name] = device_ ? Buffer(type, sizes, *device_) : Buffer(type, sizes);
  result_.state_data.emplace(name, RandomData{Kind::Small, type, shape});
  return drawn(result_.graph.state(name, result_.state[name]), Kind::Small);
}

void RandomBuilder::keep(const RandomValue& value) {
  values_.push_back(value);
  taken_.push_back(false);
}

RandomValue RandomBuilder::take(size_t index) {
  taken_[index] = true;
  return values_[index];
}

/// A run solves for the symbols from the first input on. One that is not in its shape gets an input
/// of its own, since a later size such as n / 2 would not fix it.
void RandomBuilder::bind_symbols() {
  for (const Dim& symbol : symbols_) {
    if (!mentions(numel(values_[0].tensor.shape()), symbol))
      input({Kind::Small, DType::U8, {symbol}});
  }
}

RandomGraph RandomBuilder::build() {
  Shape shape;
  for (int rank = dice.pick({1, 2, 2, 2, 3, 3, 4}); rank > 0; rank--) {
    const int64_t room = max_elements / 2 / std::max<int64_t>(largest(numel(shape)), 1);
    shape.insert(shape.begin(), size(room));
  }
  keep(fresh(shape, any_type()));
  for (int64_t remaining = dice.between(4, 14); remaining > 0;) {
    const bool extends = values_.back().tensor.dim() > 0 && dice.chance(0.8);
    const size_t index = extends ? values_.size() - 1 : dice.below(std::ssize(values_));
    const RandomValue operand = values_[index];
    const std::optional<RandomValue> next = random_op(*this, operand);
    if (!next) continue;
    take(index);
    keep(*next);
    remaining--;
  }
  for (size_t index = 0; index < values_.size(); index++) {
    if (!taken_[index] || index + 1 == values_.size() || dice.chance(0.08))
      result_.graph.output(fmt::format("y{}", index), values_[index].tensor);
  }
  bind_symbols();
  result_.reset_state(0);
  return result_;
}

RandomGraph random_graph(uint64_t seed, const std::optional<Device>& device) {
  return RandomBuilder(seed, device).build();
}

::testing::AssertionResult agrees(const RandomGraph& random, const Runner& run, uint64_t draw) {
  random.reset_state(draw);
  ::testing::AssertionResult result = agrees(random.graph, run, random.inputs(draw), random.tf32);
  if (result) return result;
  return result << fmt::format("\nin draw {} (symbols [{}]) of the graph of seed {}:\n{}", draw,
                               join(random.symbols(draw), ", "), random.seed, random.graph.str());
}

::testing::AssertionResult agrees(const RandomGraph& random, const Program& program,
                                  uint64_t draw) {
  return agrees(
      random, [&](const Buffers& inputs) { return program.run(inputs); }, draw);
}
