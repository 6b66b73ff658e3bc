// The tensor API. Ops take PyTorch's names and meanings: broadcasting, negative axes and type
// promotion. Each adds primitives to its operands' graph, and throws snell::Error there and then if
// the shapes or types do not suit it for every value of the symbols.
#pragma once

#include "snell/convolution.hpp"
#include "snell/ops/creation.hpp"
#include "snell/ops/elementwise.hpp"
#include "snell/ops/indexing.hpp"
#include "snell/ops/layers.hpp"
#include "snell/ops/reductions.hpp"
#include "snell/ops/resampling.hpp"
#include "snell/ops/views.hpp"
