// Tests any rule of the e-graph on seeded random terms, knowing nothing of what it matches.
#pragma once

#include <gtest/gtest.h>

#include "algebra/egraph.hpp"

/// Whether every term that the rule leads to has the value of the one that it came from. `fired`
/// is set to the number of terms that it rewrote.
::testing::AssertionResult keeps_values(const snell::FoldRule& rule, int* fired = nullptr);
