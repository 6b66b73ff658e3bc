// The tile IR as text. A tile is written as its type and its extent along each axis.
#include "tile/program.hpp"

namespace snell {
namespace {

std::string tile_of(const TileProgram& program, DType type, Axes axes) {
  std::vector<std::string> sides;
  for_each_axis(axes, [&](int axis) {
    sides.push_back(fmt::format("{}:{}", program.nest.name(axis), program.schedule[axis].tile()));
  });
  return fmt::format("{}[{}]", name_of(type), join(sides, ", "));
}

std::string buffer_name(const TileProgram& program, int number) {
  return fmt::format("x{}", program.layout.buffers[number].operand - program.nest.operands.data());
}

std::string line_of(const TileProgram& program, const TileOp& op) {
  constexpr std::string_view names[] = {"for tiles of",
                                        "for this unit's tiles",
                                        "for rounds",
                                        "for the round's tiles",
                                        "for steps of",
                                        "start",
                                        "repair",
                                        "fold",
                                        "contract",
                                        "merge",
                                        "share",
                                        "collect",
                                        "scan",
                                        "carry",
                                        "fetch",
                                        "copy",
                                        "take",
                                        "release",
                                        "follow the group before, near the end of",
                                        "lead the next group",
                                        "leave unless a flag is set",
                                        "barrier",
                                        "wait",
                                        "regroup",
                                        "store"};
  std::string text(names[static_cast<int>(op.kind)]);
  if (op.axis >= 0 || op.fold) text += " " + program.nest.name(op.fold ? op.fold->axis : op.axis);
  for (const size_t k : op.members) {
    const Term& member = op.fold->loop.members[k];
    text += fmt::format(" {}{}:{}", info(member->op).name, k,
                        tile_of(program, member->type, op.fold->members[k].span.tile));
  }
  if (op.scan) {
    const Term& term = op.scan->term;
    text += fmt::format(" {} {}:{}", program.nest.name(op.scan->axis), info(term->op).name,
                        tile_of(program, term->type, axes_of(term)));
  }
  if (op.buffer >= 0) text += " " + buffer_name(program, op.buffer);
  if (op.store) {
    text += fmt::format(" p{}:{}", op.store->id,
                        tile_of(program, program.nest.element_of(op.store), axes_of(op.store)));
  }
  for_each_buffer(op.is_loop() ? 0 : op.reads,
                  [&](int number) { text += " ← " + buffer_name(program, number); });
  if (op.count > 0 && !op.scan)
    text += op.kind <= TileOp::Kind::Copy ? ", a step ahead" : ", all but the last";
  if (!op.levels.empty()) text += fmt::format(", in parts of {}", join(op.levels, " and "));
  return text + (op.peels ? ", the unmasked ones first" : "");
}

void print(const TileProgram& program, const TileOps& ops, const std::string& indent,
           std::string& text) {
  for (const TileOp& op : ops) {
    print(program, op.before, indent, text);
    text += indent + line_of(program, op) + "\n";
    print(program, op.body, indent + "  ", text);
  }
}

}  // namespace

std::string to_string(const TileProgram& program) {
  constexpr std::string_view movers[] = {"the threads", "the copy engine", "gathering", "a stream"};
  const Layout& layout = program.layout;
  std::string text = fmt::format("warps: {} compute, {} copy; shared memory: {} bytes\n",
                                 layout.warps, layout.producer_warps, layout.shared_bytes);
  for (int number = 0; number < std::ssize(layout.buffers); number++) {
    const Layout::Buffer& buffer = layout.buffers[number];
    text += fmt::format(
        "{} = {} × {}{} in shared memory{}, by {}\n", buffer_name(program, number), buffer.slots,
        tile_of(program, buffer.type, buffer.operand->axes),
        buffer.operand->strip ? fmt::format(", packed, for {} steps,", buffer.period) : "",
        buffer.swizzled ? ", swizzled" : "", movers[static_cast<int>(buffer.mover)]);
  }
  print(program, program.ops, "", text);
  return text;
}

}  // namespace snell
