// Runs a graph through lowering, fusion and the rules alone: every term is evaluated in f64, so a
// wrong answer is the algebra's fault and not a schedule's or a backend's.
#pragma once

#include "algebra/rules.hpp"
#include "plan/region.hpp"

class FormRunner {
 public:
  /// Fuses whatever may be fused.
  explicit FormRunner(const snell::Graph& graph);

  /// `run` meets every form of every kernel with the choices below this.
  size_t choices() const;
  /// With `parts`, each outermost fold is first split into that many. Updates the state.
  snell::Buffers run(const snell::Buffers& inputs, size_t choice, int64_t parts = 0) const;

  bool used(std::string_view rule) const;
  /// The fewest folds over `extent` with which the whole graph can be computed.
  int passes(const snell::Dim& extent) const;
  std::string str(size_t choice) const;

 private:
  struct Step {
    snell::Region region;
    std::vector<snell::Form> forms;
  };

  snell::Graph graph_;
  std::vector<Step> steps_;
};
