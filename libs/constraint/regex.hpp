// Regular expressions in the syntax of ECMAScript, which JSON Schema uses, as automata.
#pragma once

#include "dfa.hpp"

namespace snell::constraint {

/// The texts that `pattern` matches as a whole.
Dfa whole_matches(std::string_view pattern, Budget& budget);
/// The texts in which `pattern` matches anywhere.
Dfa partial_matches(std::string_view pattern, Budget& budget);

}  // namespace snell::constraint
