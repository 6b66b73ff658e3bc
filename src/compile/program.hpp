// What is behind a Program.
#pragma once

#include "runtime/executable.hpp"

namespace snell {

/// What the caller has allowed the compiler. It holds too when a file's graph is compiled again.
struct Permissions {
  bool libraries = true;
  bool tf32 = false;
  int activation_bits = 0;
};

/// By node: whether a plan for the whole graph would keep it in memory. The inputs that are named
/// as `weights` are taken for state.
std::vector<bool> stored_nodes(const Graph& graph, const std::set<std::string>& weights,
                               const CompileOptions& options);

/// For a plan from a file, whose steps have no terms: gives them those of a new plan for the graph,
/// and returns what checks them. Empty if the new plan has other steps.
StepRunner checker_for_loaded_plan(Plan& plan, const Graph& graph, const Permissions& permissions,
                                   const Device& device);

struct Program::Data {
  Data(Graph graph, Permissions permissions, Plan plan, const Device& device,
       std::map<Hash, Routine> routines, StepRunner step_runner)
      : graph(std::move(graph)),
        permissions(permissions),
        device(device),
        instruction_set(device.backend()->instruction_set()),
        executable(std::move(plan), device, std::move(routines), std::move(step_runner)) {}

  Graph graph;  ///< Its own copy, which shares its constants with the plan.
  Permissions permissions;
  Device device;
  std::string instruction_set;  ///< Of its machine code.
  Executable executable;
  Report report;
};

}  // namespace snell
