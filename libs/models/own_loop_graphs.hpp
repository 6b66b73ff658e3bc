// The graphs of a model for a caller with a loop of its own: one sequence, in a cache with no
// pages.
#pragma once

#include "decoder.hpp"
#include "loaded_model.hpp"

namespace snell::models {

/// As `LanguageModel::graphs`.
std::vector<ModelGraph> own_loop_graphs(const LoadedModel& model, const ContextMemory& memory);

}  // namespace snell::models
