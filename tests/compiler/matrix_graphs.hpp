// Small graphs whose sums of products can run on matrix instructions.
#pragma once

#include "random_graph.hpp"

std::vector<std::string> matrix_graph_names();
/// `type` is that of the operands: f16 or bf16.
/// The rule that the graph is there to test.
std::string_view matrix_rule(const std::string& name);
RandomGraph matrix_graph(const std::string& name, snell::DType type, const snell::Device& device);
