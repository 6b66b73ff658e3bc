// Applies a model's parts in a graph, one layer at a time. Every result is f32.
#pragma once

#include "snell/nn/layers.hpp"
#include "weights.hpp"

namespace snell::models {

/// x · yᵀ with an f32 result. Rounding `x` to a narrower `y`'s type permits matrix instructions.
Tensor product(const Tensor& x, const Tensor& y);
Tensor soft_cap(const Tensor& x, std::optional<double> cap);
double greatest_finite(DType type);

/// Labels the ops that are added to a graph while it lives.
class Labelling {
 public:
  Labelling(const Graph& graph, const Label& label) : graph_(graph), outer_(graph_.label(label)) {}
  Labelling(const Labelling&) = delete;
  ~Labelling() { graph_.label(outer_); }

 private:
  Graph graph_;
  Label outer_;
};

/// The modules that it gives out refer to it.
struct PartOps {
  const Config& config;
  const Weights& weights;
  DType dtype;  ///< That the model computes in.
  Graph graph;
  Dim tokens;
  int64_t layer_number = 0;

  const LayerConfig& layer() const { return config.layers[layer_number]; }
  bool has(Part part) const { return weights.contains(key(part)); }
  Labelling labelling(const char* op, Part part) const;

  Tensor vector(Part part);
  /// In the model's type, for a use other than a product with whole rows.
  Tensor matrix(Part part);
  Tensor look_up(const Tensor& ids, Part part);
  /// With the matrix alone.
  Tensor times(const Tensor& x, Part part) const;
  /// With its bias and its adapter too.
  Tensor project(const Tensor& x, Part part);
  /// Each of `blocks`, [blocks, rows, width], by the expert that `ids` names for it.
  Tensor project(const Tensor& blocks, const Tensor& ids, Part part);
  /// Along the last axis, if the model has this norm.
  Tensor norm(const Tensor& x, Part part, std::optional<double> epsilon = {});

  nn::Module norm(Part part);
  nn::Linear projection(Part part);
  /// The projections that `part` holds side by side. They must all be called on one tensor, since
  /// the first call makes the product for all.
  std::vector<nn::Linear> projections(Part part, const Shape& sizes);
  nn::Module activation() const;

 private:
  Weights::key_type key(Part part) const { return {is_in_layer(part) ? layer_number : 0, part}; }
  const Parameters& parameters(Part part) const { return weights.at(key(part)); }
  Tensor adapted(const Tensor& weight, Part part);
  Tensor with_bias(const Tensor& x, Part part);
  /// `multiply` gives the product of its argument with the part's matrix.
  Tensor times(const Tensor& x, Part part, const nn::Module& multiply) const;
};

}  // namespace snell::models
