// JSON numbers with bounds and factors, as automata over their digits.
//
// Numbers are given and matched in plain decimals, such as "-12.5", with no exponent.
#pragma once

#include "dfa.hpp"

namespace snell::constraint {

/// Integers of at most `whole_digits` digits and, if wanted, fractions of at most 15 significant
/// digits. No two of those are read as the same double, so an exclusive bound still holds after
/// parsing. Zero has no sign.
Dfa decimal_numbers(int whole_digits, bool with_fractions, Budget& budget);

// These two say nothing useful of a text that is not a decimal number.
/// The numbers above `bound` if `side` is 1, or below it if `side` is -1.
Dfa numbers_beyond(std::string_view bound, int side, bool with_bound, Budget& budget);
Dfa multiples_of(std::string_view factor, Budget& budget);

}  // namespace snell::constraint
