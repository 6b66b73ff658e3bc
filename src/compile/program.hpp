// The implementation of a Program.
#pragma once

#include "runtime/executable.hpp"

namespace snell {

/// The caller's permissions. They are saved, and apply again if a file's graph is recompiled.
struct Permissions {
  bool libraries = true;
  bool tf32 = false;
  int activation_bits = 0;
};

/// By node: whether a plan for the whole graph would keep it in memory. The inputs named in
/// `weights` are treated as state.
std::vector<bool> stored_nodes(const Graph& graph, const std::set<std::string>& weights,
                               const CompileOptions& options);

/// The steps of a plan from a file have no terms to check against. This plans the graph again,
/// copies the terms into `plan`, and returns the checker. Empty if the new plan's steps differ.
StepRunner checker_for_loaded_plan(Plan& plan, const Graph& graph, const Permissions& permissions,
                                   const Device& device);

struct Program::Data {
  Graph graph;  ///< Its own copy, which shares its constants with the plan.
  Permissions permissions;
  Device device;
  Executable executable;
  std::string instruction_set;  ///< What its machine code was built for.
  Report report;
};

}  // namespace snell
