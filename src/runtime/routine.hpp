// The machine code of one step.
#pragma once

#include "codegen/source.hpp"
#include "runtime/backend.hpp"

namespace snell {

/// The launches that do one step. Each takes the step's slots, the temporaries and the symbols.
struct Routine {
  struct Launch {
    std::shared_ptr<const Function> function;
    Source source;
    std::string binary;
  };
  std::vector<Launch> launches;
  std::vector<Param> temporaries;
};

}  // namespace snell
