// An encoder's modules by their names in a checkpoint, with their weights on the device.
#pragma once

#include "embed/network.hpp"
#include "snell/nn/layers.hpp"

namespace snell::embed {

/// The modules take and give f32, whatever the type of the weights.
class EncoderWeights {
 public:
  /// The names in the checkpoint may have `prefix` before them.
  EncoderWeights(Graph graph, const WeightPlan& plan, std::string prefix);

  nn::Linear linear(const std::string& module, int64_t in, int64_t out,
                    Quantization format = Quantization::None);
  nn::LayerNorm norm(const std::string& module, int64_t width, double epsilon);
  Tensor look_up(const std::string& module, int64_t rows, int64_t width, const Tensor& ids);

 private:
  std::string stored_name(const std::string& module, const std::string& part) const;
  Tensor vector(const std::string& module, const std::string& part, int64_t size);
  models::Weight matrix(const std::string& module, int64_t rows, int64_t columns,
                        Quantization format);
  std::optional<Tensor> panels(const std::string& module, int64_t rows, int64_t columns);

  Graph graph_;
  const WeightPlan& plan_;
  std::string prefix_;
  models::MatrixMaker maker_;
};

}  // namespace snell::embed
