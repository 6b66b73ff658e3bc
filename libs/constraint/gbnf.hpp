// Reading a grammar in GBNF, llama.cpp's form of BNF.
#pragma once

#include "grammar.hpp"

namespace snell::constraint {

/// Adds the rules to an empty grammar, and sets its root.
void read_gbnf(std::string_view source, Grammar& grammar);

}  // namespace snell::constraint
