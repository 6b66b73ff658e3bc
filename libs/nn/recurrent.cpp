// The cells of LSTM and GRU, and one unrolling for both.
#include "snell/nn/recurrent.hpp"

#include <array>
#include <utility>

namespace snell::nn {
namespace {

template <class Cell>
constexpr int64_t gate_count = std::is_same_v<Cell, LSTMCell> ? 4 : 3;

/// `suffix` says which layer and direction, as in "weight_ih_l1_reverse".
template <class Cell>
Cell load_cell(const Parameters& p, int64_t in, int64_t hidden, bool has_bias,
               const std::string& suffix) {
  const int64_t out = gate_count<Cell> * hidden;
  const auto projection = [&](const std::string& kind, int64_t size) {
    return Linear{p.get("weight_" + kind + suffix, {out, size}),
                  has_bias ? p.get("bias_" + kind + suffix, {out}) : Tensor()};
  };
  return {projection("ih", in), projection("hh", hidden)};
}

// A step, given the input's share of the gates, which is one product for a whole sequence.

LSTMState advance(const LSTMCell& cell, const Tensor& from_input, const LSTMState& state) {
  const std::vector<Tensor> gates = chunk(from_input + cell.recurrent(state.hidden), 4, -1);
  const Tensor kept = sigmoid(gates[1]) * state.cell;
  const Tensor memory = kept + sigmoid(gates[0]) * tanh(gates[2]);
  return {sigmoid(gates[3]) * tanh(memory), memory};
}

Tensor advance(const GRUCell& cell, const Tensor& from_input, const Tensor& hidden) {
  const std::vector<Tensor> given = chunk(from_input, 3, -1);
  const std::vector<Tensor> own = chunk(cell.recurrent(hidden), 3, -1);
  const Tensor fresh = tanh(given[2] + sigmoid(given[0] + own[0]) * own[2]);
  return fresh + sigmoid(given[1] + own[1]) * (hidden - fresh);
}

/// The tensors of a state. The first is the cell's output.
std::array<Tensor*, 2> parts(LSTMState& state) { return {&state.hidden, &state.cell}; }
std::array<Tensor*, 1> parts(Tensor& state) { return {&state}; }

/// Runs `cell` along the first axis of `x`, moving `state` on, and returns its outputs.
template <class Cell>
Tensor unroll(const Cell& cell, const Tensor& x, bool backwards, typename Cell::State& state) {
  const int64_t steps = *x.size(0).constant();
  const Tensor from_input = cell.input(x);
  Shape shape = x.shape();
  shape.back() = cell.recurrent.weight.size(1);
  Tensor outputs = zeros(x.graph(), shape, x.dtype());
  for (int64_t i = 0; i < steps; i++) {
    // With the position as data, and not as a slice's offset, all steps share a few kernels.
    const std::vector position = {static_cast<int32_t>(backwards ? steps - 1 - i : i)};
    const Tensor at = x.graph().constant(Buffer(position, {1}));
    state = advance(cell, select(index_select(from_input, 0, at), 0, 0), state);
    outputs = index_copy(outputs, 0, at, unsqueeze(*parts(state)[0], 0));
  }
  return outputs;
}

}  // namespace

LSTMCell::LSTMCell(Linear input, Linear recurrent)
    : input(std::move(input)), recurrent(std::move(recurrent)) {}

LSTMCell::LSTMCell(const Parameters& p, int64_t in, int64_t hidden, bool has_bias)
    : LSTMCell(load_cell<LSTMCell>(p, in, hidden, has_bias, "")) {}

LSTMState LSTMCell::operator()(const Tensor& x, const LSTMState& state) const {
  return advance(*this, input(x), state);
}

GRUCell::GRUCell(Linear input, Linear recurrent)
    : input(std::move(input)), recurrent(std::move(recurrent)) {}

GRUCell::GRUCell(const Parameters& p, int64_t in, int64_t hidden, bool has_bias)
    : GRUCell(load_cell<GRUCell>(p, in, hidden, has_bias, "")) {}

Tensor GRUCell::operator()(const Tensor& x, const Tensor& state) const {
  return advance(*this, input(x), state);
}

template <class Cell>
Recurrent<Cell>::Recurrent(const Parameters& p, int64_t in, int64_t hidden,
                           const RecurrentOptions& options)
    : options(options) {
  if (options.layers < 1)
    throw Error("Recurrent: cannot have " + std::to_string(options.layers) + " layers");
  for (int64_t layer = 0; layer < options.layers; layer++) {
    const std::string suffix = "_l" + std::to_string(layer);
    cells.push_back(load_cell<Cell>(p, in, hidden, options.has_bias, suffix));
    if (options.bidirectional)
      cells.push_back(load_cell<Cell>(p, in, hidden, options.has_bias, suffix + "_reverse"));
    in = options.bidirectional ? 2 * hidden : hidden;
  }
}

template <class Cell>
auto Recurrent<Cell>::operator()(const Tensor& x, const State& initial) const -> Result {
  const int step_axis = options.batch_first && x.dim() == 3 ? 1 : 0;
  if (x.dim() < 2 || x.dim() > 3 || x.size(step_axis).constant().value_or(0) < 1) {
    throw Error("Recurrent: cannot unroll " + to_string(x.shape()) +
                ": it needs two or three axes, and a fixed number of steps");
  }
  Tensor sequence = transpose(x, 0, step_axis);
  Shape shape = sequence.shape();
  shape.front() = cells.size();
  shape.back() = cells.front().recurrent.weight.size(1);
  State whole = initial;
  for (Tensor* part : parts(whole)) {
    if (!part->defined()) *part = zeros(x.graph(), shape, x.dtype());
    if (part->shape() != shape) {
      throw Error("Recurrent: the state must be " + to_string(shape) + ", not " +
                  to_string(part->shape()));
    }
  }

  std::vector<State> states(cells.size(), whole);
  std::vector<Tensor> directions;
  for (size_t i = 0; i < cells.size(); i++) {
    for (Tensor* part : parts(states[i])) *part = select(*part, 0, i);
    directions.push_back(unroll(cells[i], sequence, /*backwards=*/!directions.empty(), states[i]));
    if (directions.size() == 2 || !options.bidirectional)
      sequence = cat(std::exchange(directions, {}), -1);
  }
  for (size_t part = 0; part < parts(whole).size(); part++) {
    std::vector<Tensor> finals;
    for (State& state : states) finals.push_back(*parts(state)[part]);
    *parts(whole)[part] = stack(finals);
  }
  return {transpose(sequence, 0, step_axis), whole};
}

template struct Recurrent<LSTMCell>;
template struct Recurrent<GRUCell>;

}  // namespace snell::nn
