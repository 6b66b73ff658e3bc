// Using what earlier searches have stored.
#pragma once

#include "search/search.hpp"

namespace snell {

/// The stored winners for the plan's steps, but not for those in `pinned`.
///
/// A winner whose code is what was checked on this machine is taken as it is. One that was
/// imported, or whose code has changed since, is first checked and timed as a search would, and
/// is stored again if it passes. If it cannot be checked, it is not used.
Selections stored_winners(const Plan& plan, Space& space, Results& results, Backend& backend,
                          const std::map<std::string, std::string>& pinned);

}  // namespace snell
