// Small graphs with the shapes of a model's kernels: long rows, whole packs and loaded bounds,
// which random graphs seldom have. Their inputs are drawn like a random graph's.
#pragma once

#include "random_graph.hpp"

std::vector<std::string> realistic_graph_names();
RandomGraph realistic_graph(const std::string& name, const snell::Device& device);
