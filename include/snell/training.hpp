// Training. Parameters and an optimiser's moments are state, so one run of one program is a whole
// step: forward, backward and update.
//
//   TrainingState state;
//   Trainer trainer(graph, state);
//   const Tensor w = trainer.parameter("w", initial);
//   trainer.adamw(grad(loss, trainer.parameters()), graph.input("rate", {}));
#pragma once

#include <filesystem>

#include "snell/autograd.hpp"
#include "snell/ops/arguments.hpp"
#include "snell/state_copies.hpp"

namespace snell {

/// Everything that is needed to resume training, as named buffers on one device. A shared handle.
class TrainingState {
 public:
  explicit TrainingState(Device device = {});

  const Device& device() const { return device_; }
  const Buffers& buffers() const { return *buffers_; }
  /// The buffer of that name. The first call makes it as a copy of `initial`.
  Buffer buffer(const std::string& name, const Buffer& initial) const;

  /// One safetensors file, which replaces an old one all at once. If the state is split across
  /// ranks, every rank must call this, unless Shards::collect() has followed the last step.
  void save(const std::filesystem::path& path) const;
  /// Overwrites every buffer, so call it once the graphs are built. If the file lacks one, or has
  /// it in another type or shape, this throws and changes nothing. A file of plain weights
  /// leaves the optimiser's buffers as they are.
  void load(const std::filesystem::path& path) const;

 private:
  Device device_;
  std::shared_ptr<Buffers> buffers_;
  std::shared_ptr<StateOriginals> originals_;
};

/// As in torch.optim, and so are the defaults.
struct SgdOptions {
  double momentum = 0, weight_decay = 0;
  bool nesterov = false;
};
struct AdamWOptions {
  double beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0.01;
};

/// One graph's view of a TrainingState. Several graphs may share the state.
class Trainer {
 public:
  Trainer(Graph graph, TrainingState state);

  /// Its value when the step starts. Keep it in f32, and cast it to bf16 where it is used.
  Tensor parameter(const std::string& name, const Buffer& initial);
  const Tensors& parameters() const { return parameters_; }
  /// State that no optimiser touches, such as running statistics. Graph::update sets it.
  Tensor variable(const std::string& name, const Buffer& initial);
  /// How many updates came before this one, as an i64: a counter for dropout and for schedules.
  Tensor step();

  /// Each run updates the parameters that `gradients` names. Call once for each group of them.
  void sgd(const Tensors& gradients, const TensorLike& rate, const SgdOptions& options = {});
  void adamw(const Tensors& gradients, const TensorLike& rate, const AdamWOptions& options = {});

 private:
  Tensor parameter_for(const std::string& name, const Tensor& gradient) const;
  Tensor moment(const std::string& name, const std::string& kind);
  void count_step();

  Graph graph_;
  TrainingState state_;
  Tensors parameters_, variables_;
  bool counts_ = false;
};

/// The 2-norm of all the gradients together, in at least f32.
Tensor total_norm(const Tensors& gradients);
/// Scales them so that their total norm is at most `most`.
Tensors clip_grad_norm(const Tensors& gradients, double most);

}  // namespace snell
