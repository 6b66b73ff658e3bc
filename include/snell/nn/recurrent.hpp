// LSTM and GRU. A graph has no loops, so a sequence is either unrolled, which needs a fixed length,
// or fed in pieces, with the recurrent state kept in the graph's state between runs.
#pragma once

#include <vector>

#include "snell/nn/layers.hpp"

namespace snell::nn {

struct LSTMState {
  Tensor hidden, cell;
};

/// One step. `x` is [..., in], and the state is [..., hidden].
struct LSTMCell {
  using State = LSTMState;

  LSTMCell(Linear input, Linear recurrent);
  LSTMCell(const Parameters& p, int64_t in, int64_t hidden, bool has_bias = true);
  State operator()(const Tensor& x, const State& state) const;

  Linear input, recurrent;  ///< Each gives the input, forget, cell and output gates.
};

struct GRUCell {
  using State = Tensor;

  GRUCell(Linear input, Linear recurrent);
  GRUCell(const Parameters& p, int64_t in, int64_t hidden, bool has_bias = true);
  State operator()(const Tensor& x, const State& state) const;

  Linear input, recurrent;  ///< Each gives the reset, update and new gates.
};

struct RecurrentOptions {
  int64_t layers = 1;
  bool has_bias = true;
  bool batch_first = false;
  bool bidirectional = false;
};

/// Layers of cells, unrolled over a sequence.
template <class Cell>
struct Recurrent {
  /// [layers * directions, batch, hidden]
  using State = typename Cell::State;
  struct Result {
    Tensor output;  ///< As `x`, with directions * hidden features.
    State state;
  };

  Recurrent(const Parameters& p, int64_t in, int64_t hidden, const RecurrentOptions& options = {});
  /// `x` is [steps, batch, in], or with `batch_first` [batch, steps, in]; it and the state may lack
  /// the batch. An undefined state is zeros.
  Result operator()(const Tensor& x, const State& initial = {}) const;

  std::vector<Cell> cells;  ///< By layer, and then by direction.
  RecurrentOptions options;
};

using LSTM = Recurrent<LSTMCell>;
using GRU = Recurrent<GRUCell>;
extern template struct Recurrent<LSTMCell>;
extern template struct Recurrent<GRUCell>;

}  // namespace snell::nn
