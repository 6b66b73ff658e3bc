// Seeded random graphs, for testing the compiler against the interpreter.
//
// A graph has 4 to 14 ops over ragged and symbolic sizes and every type: views, arithmetic, folds,
// scans, indexing, state, matrix products and attention. Only values that every fair evaluation
// gets exactly reach a comparison, a floor or an index, so `agrees` holds for any right program.
#pragma once

#include "comparison.hpp"

/// How to draw the elements of an input, a constant or a state.
struct RandomData {
  enum class Kind : uint8_t {
    Small,  ///< Integers up to 8 in size; for a float, a quarter of one.
    Any,    ///< Any integer of the type; for a float, any value between -2 and 2.
    Index,  ///< Integers below `limit`.
  };
  Kind kind;
  snell::DType type;
  snell::Shape shape;
  snell::Dim limit;

  snell::Buffer draw(uint64_t seed, const std::vector<int64_t>& symbols) const;
};

struct RandomGraph {
  /// The symbols' values, by id. Draw 2 has the least ones, and draw 3 the greatest.
  std::vector<int64_t> symbols(uint64_t draw) const;
  snell::Buffers inputs(uint64_t draw) const;
  /// Overwrites the buffers of `state`.
  void reset_state(uint64_t draw) const;

  uint64_t seed = 0;
  snell::Graph graph;
  bool tf32 = false;  ///< Whether the terms of its sums may be rounded so.
  snell::Buffers state;
  std::map<std::string, RandomData> input_data, state_data;
  /// The values that each symbol is drawn from, both ends included.
  std::vector<std::pair<int64_t, int64_t>> symbol_ranges;
};

/// The state lives on `device`, or else on the host. A seed gives the same graph on any device.
RandomGraph random_graph(uint64_t seed, const std::optional<snell::Device>& device = {});

/// Resets the state, runs once on the inputs of `draw`, and compares the outputs and the state with
/// the interpreter's. A failure shows the seed and the graph.
::testing::AssertionResult agrees(const RandomGraph& random, const Runner& run, uint64_t draw);
::testing::AssertionResult agrees(const RandomGraph& random, const snell::Program& program,
                                  uint64_t draw);
