// Whether a program computes what its graph means.
//
// A compiler may reorder sums, fuse multiplications with additions and skip roundings, so floats
// need a tolerance. Each element gets its own, from a running error analysis of the graph on the
// inputs at hand. Integers, bools and floats that are only moved about must be equal. The analysis
// takes it on trust that comparisons, floors and casts to integers are given exact values.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "snell/program.hpp"

/// Equal types, shapes and elements, except that floats may differ by `tolerances`, if there are
/// any. NaN matches NaN.
::testing::AssertionResult matches(const snell::Buffer& actual, const snell::Buffer& expected,
                                   const std::vector<double>& tolerances = {});

using Runner = std::function<snell::Buffers(const snell::Buffers& inputs)>;

/// Calls `run` once, and compares its outputs and the state that it leaves with the interpreter's.
::testing::AssertionResult agrees(const snell::Graph& graph, const Runner& run,
                                  const snell::Buffers& inputs, bool tf32 = false);
::testing::AssertionResult agrees(const snell::Graph& graph, const snell::Program& program,
                                  const snell::Buffers& inputs);
