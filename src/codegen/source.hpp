// The text of one launch: a function for each of its nests, and an entry point that hands out jobs.
#pragma once

#include "tile/program.hpp"

namespace snell {

struct Part {
  TileProgram program;
  std::vector<int> arguments;       ///< For each parameter, which of the launch's addresses it is.
  std::vector<TileProgram> hosted;  ///< The earlier stages that each of its jobs runs first.
};

struct Source {
  struct Map {
    int argument, box_rows;
    Expr columns, rows, stride;
    DType type;
    int box_bytes = Rings::panel_bytes;
  };
  std::string text;  ///< To follow the target's prelude. It holds no text of a user's.
  Expr jobs;
  int threads = 1;
  int shared_bytes = 0;
  std::vector<Map> maps;
  Shape sizes;  ///< For a library's kernel.

  Grid grid(std::span<const int64_t> symbols) const;
};

/// A launch has the threads of its widest part, and in the others the surplus ones leave at once.
/// Streams go only with streams, and persistent parts with rings only with their like. Any other
/// part with matrix instructions or with rings goes alone.
bool can_share_launch(const std::vector<Part>& parts, const Target& target);
const Layout& widest_layout(const std::vector<Part>& parts);
/// Parts with producers divide the units by the bytes that they read. Any other part has them all.
std::vector<int> share_units(const std::vector<Part>& parts, const Target& target);

/// The launch takes `addresses` addresses, and then the symbols' values.
Source generate(const std::vector<Part>& parts, int addresses, const Target& target);

}  // namespace snell
