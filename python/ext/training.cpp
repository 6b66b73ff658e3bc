// Gradients, optimisers and their state.
#include "snell/training.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include "bindings.hpp"

namespace snell::python {
namespace {

template <class Operands>
void bind_grad(nb::module_& module) {
  module.def(
      "grad",
      [](const Tensor& y, const Operands& xs, const std::optional<Tensor>& weights) {
        return grad(y, xs, weights.value_or(Tensor()));
      },
      "y"_a, "xs"_a, "weights"_a = nb::none());
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_grad<Tensor>(module);
  bind_grad<std::vector<Tensor>>(module);
  bind_grad<Tensors>(module);
  module.def("total_norm", total_norm, "gradients"_a);
  module.def("clip_grad_norm", clip_grad_norm, "gradients"_a, "most"_a);

  nb::class_<TrainingState>(module, "TrainingState", "Parameters and moments, on one device.")
      .def(nb::init<Device>(), "device"_a)
      .def_prop_ro("device", &TrainingState::device)
      .def("buffers", &TrainingState::buffers)
      .def("save", &TrainingState::save, "path"_a)
      .def("load", &TrainingState::load, "path"_a);

  const AdamWOptions usual;
  nb::class_<Trainer>(module, "Trainer", "One graph's view of a TrainingState.")
      .def(nb::init<Graph, TrainingState>(), "graph"_a, "state"_a)
      .def(
          "parameter",
          [](Trainer& self, const std::string& name, nb::handle initial) {
            return self.parameter(name, to_buffer(initial));
          },
          "name"_a, "initial"_a)
      .def(
          "variable",
          [](Trainer& self, const std::string& name, nb::handle initial) {
            return self.variable(name, to_buffer(initial));
          },
          "name"_a, "initial"_a)
      .def("parameters", &Trainer::parameters)
      .def("step", &Trainer::step)
      .def(
          "sgd",
          [](Trainer& self, const Tensors& gradients, const TensorLike& rate, double momentum,
             double weight_decay, bool nesterov) {
            self.sgd(gradients, rate, {momentum, weight_decay, nesterov});
          },
          "gradients"_a, "rate"_a, nb::kw_only(), "momentum"_a = 0.0, "weight_decay"_a = 0.0,
          "nesterov"_a = false)
      .def(
          "adamw",
          [](Trainer& self, const Tensors& gradients, const TensorLike& rate, double beta1,
             double beta2, double eps, double weight_decay) {
            self.adamw(gradients, rate, {beta1, beta2, eps, weight_decay});
          },
          "gradients"_a, "rate"_a, nb::kw_only(), "beta1"_a = usual.beta1, "beta2"_a = usual.beta2,
          "eps"_a = usual.eps, "weight_decay"_a = usual.weight_decay);
}

}  // namespace snell::python
