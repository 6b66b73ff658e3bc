// Whether a plan's steps run as launches, or as the stages of a chain.
#pragma once

#include "search/compiler_pool.hpp"
#include "search/search_state.hpp"

namespace snell {

/// Whether a search should leave time for `try_chain`.
bool may_gain_by_chain(const SearchState& state);
/// Times the executable with a chain and without, and leaves it the faster way, which it stores.
void try_chain(SearchState& state, DryRun& dry_run, CompilerPool& compilers);

/// Gives the executable a chain, if the caller asks for one or else a search has found it faster.
void add_chosen_chain(Executable& executable, Space& space, const Selections& selections,
                      Results& results, Backend& backend, std::optional<bool> asked);

}  // namespace snell
