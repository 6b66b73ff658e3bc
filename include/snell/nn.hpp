// Modules, with PyTorch's meanings and names for their parameters.
//
//   const nn::Parameters p(graph, Checkpoint("model.safetensors"));
//   const Tensor y = nn::Linear(p / "layers" / 3 / "fc1", 384, 1536)(x);
//
// A module is a plain struct of tensors, and calling it adds ops to their graph. A weight may be
// any expression, such as a dequantisation, and of any float type: it is cast to the type of the
// activations. An optional tensor is left undefined.
#pragma once

#include "snell/nn/config.hpp"
#include "snell/nn/layers.hpp"
#include "snell/nn/parameters.hpp"
#include "snell/nn/recurrent.hpp"
#include "snell/nn/transformer.hpp"
#include "snell/snell.hpp"
