// Products on matrix instructions, and the channels that feed them. A product runs on by itself
// until it is waited for, so its sums are an array that is read only after a wait.
#include <algorithm>

#include "codegen/emitter.hpp"

namespace snell {
namespace {

constexpr int row_bytes = MatrixUnit::panel_bytes;
constexpr int warp_rows = 2 * MatrixUnit::row_lanes;

}  // namespace

std::string Emitter::body_with_channels() const {
  std::string text =
      "  const u32 base = shared_address(shared);\n  const i32 warp = warp_number(thread);\n";
  int barriers = layout_.barriers_offset;
  for (size_t i = 0; i < layout_.rings.size(); i++) {
    const Layout::Ring& ring = layout_.rings[i];
    text += fmt::format("  Channel<{}, {}, {}, {}, {}> c{}(base + {}, base + {}, thread, {});\n",
                        ring.slots, ring.panels, ring.rows, size_of(nest_.operands),
                        nest_.channels[i].window.gathered, i, ring.offset, barriers, layout_.warps);
    barriers += 16 * ring.slots;
  }
  const std::string stride = is_persistent() ? std::to_string(target_.units) : "jobs";
  const auto trade = [&](int registers, int others) {
    return registers == others ? ""
                               : fmt::format("  keep_registers<{}, {}>();\n", registers, others);
  };
  const int few = std::min(layout_.producer_registers, layout_.consumer_registers);
  const auto jobs = [&](const std::string& body) {
    return fmt::format("  for (; job < jobs; job += {}) {{\n{}  }}\n", stride, body);
  };
  return text + fmt::format(
                    "  Outlet outlet(base + {} + warp * {}, thread);\n  start_channels();\n"
                    "  if (warp >= {}) {{\n{}  if (warp >= {}) return;\n{}  }} else {{\n{}{}  }}\n"
                    "  finish_copies();\n",
                    layout_.outlet_offset, 2 * warp_rows * row_bytes, layout_.warps,
                    trade(few, layout_.consumer_registers),
                    layout_.warps + (nest_.gathers ? MatrixUnit::warps : 1),
                    jobs(code_.producer_text()), trade(layout_.consumer_registers, few),
                    jobs(code_.text()));
}

std::string Emitter::instructions() const {
  return target_.matrix.define
             ? join(widths_, "",
                    [&](int width) { return target_.matrix.define(nest_.operands, width); })
             : "";
}

/// Where the window's current tile starts: along, across, and the rest in aligned units.
Values Emitter::corner(const Window& window, const Expr& along, const Expr& across) {
  const auto start = [&](int axis) { return axes_[axis].tile_start; };
  Values values;
  for (const Expr& e : {start(id_of(window.along)) + along, start(id_of(window.across)) + across,
                        uniform(window.rest, start) / unit_of(nest_.operands)}) {
    values.push_back(code_.convert(DType::I32, code_.index(e)));
  }
  return values;
}

Scope* Emitter::scope_of(int channel) {
  Values loops;
  for_each_axis(nest_.channels[channel].axes,
                [&](int axis) { loops.push_back({.scope = axes_[axis].loop}); });
  return code_.scope_of(loops);
}

/// Waits for all products. In a loop, that frees the last step's slots and those just used.
void Emitter::settle(Scope* scope) {
  code_.statement(scope, "wait_for_products<0>();");
  for (int channel = 0; scope->parent && channel < std::ssize(nest_.channels); channel++) {
    const bool is_taken = std::ranges::count(held_[scope], channel) > 0;
    const bool is_used = nest_.channels[channel].users == 1 && used_.contains({scope, channel});
    if (scope_of(channel) != scope || (is_taken && !is_used)) continue;
    code_.statement(scope, fmt::format("c{}.release(0);", channel));
    // Should the product be written again, it needs a slot of its own.
    std::erase_if(taken_, [&](const auto& entry) {
      return entry.first.starts_with(fmt::format("c{}.", channel));
    });
    used_.erase({scope, channel});
    std::erase(held_[scope], channel);
  }
}

/// Each thread of the producers copies one unit in every sixteenth row of each panel.
void Emitter::gather(int channel, Scope* scope) {
  constexpr int units = row_bytes / 16;
  const Window& window = nest_.channels[channel].window;
  const Layout::Ring& ring = layout_.rings[channel];
  const int producers = MatrixUnit::warps * target_.lanes;
  const Expr thread = code_.variable({fmt::format("(thread & {})", producers - 1)}, producers);
  const Expr unit = code_.variable(code_.index(thread % units), units);
  const Expr first_row = code_.variable(code_.index(thread / units), producers / units);
  code_.produce(scope, fmt::format("c{}.open();", channel));
  for (int panel = 0; panel < ring.panels; panel++) {
    for (int row = 0; row < ring.rows; row += producers / units) {
      Value wanted = code_.integer(DType::Bool, 1);
      std::map<int, Expr> at;
      // Past a free axis's end anything will do, but a sum needs zeros.
      const auto place = [&](const Expr& axis, const Expr& offset, int step) {
        const Expr position = (axes_[id_of(axis)].tile_start + offset) / step;
        const auto exists = less(position, extent_of(axis) / step);
        if (exists && nest_.axes[id_of(axis)].folded) wanted = code_.infix(wanted, "&", *exists);
        at[id_of(axis)] =
            step * code_.variable(code_.index(min(position, extent_of(axis) / step - 1)),
                                  extent_of(axis) / step);
      };
      place(window.along, panel * nest_.panel() + unit * unit_of(nest_.operands),
            unit_of(nest_.operands));
      place(window.across, first_row + row, 1);
      const auto position = [&](int axis) {
        return at.contains(axis) ? at[axis] : axes_[axis].tile_start;
      };
      if (window.condition) wanted = code_.infix(wanted, "&", uniform(window.condition, position));
      const Value from = code_.address(window.access->type, fmt::format("p{}", window.access->id),
                                       uniform(window.access->index[0], position));
      code_.produce(
          scope,
          fmt::format("c{}.put({}, {}, {}, {});", channel, panel, row, from.text, wanted.text),
          {from, wanted});
    }
  }
  code_.produce(scope, fmt::format("c{}.close();", channel));
}

/// The producer fills a slot and the others take it, once for each tile.
Value Emitter::take(int channel) {
  const auto& [window, axes, users] = nest_.channels[channel];
  std::string tile = fmt::format("c{}.", channel);
  for_each_axis(axes, [&](int axis) { tile += hex(hash(axes_[axis].tile_start)); });
  const auto [entry, is_new] = taken_.try_emplace(tile);
  if (!is_new) return entry->second;
  Scope* scope = scope_of(channel);
  if (window.gathered) {
    gather(channel, scope);
  } else {
    const std::string who = nest_.gathers ? fmt::format("if (warp == {}) ", layout_.warps) : "";
    const Values at = corner(window, 0, 0);
    code_.produce(scope, fmt::format("{0}c{1}.fill(maps + {1}, {2});", who, channel, list(at)), at);
  }
  held_[scope].push_back(channel);
  return entry->second =
             code_.snapshot(scope, DType::U32, false, fmt::format("c{}.take()", channel));
}

/// Hands back the slots that `scope` took. The latest products of `fold` keep theirs and run on
/// into its next step, if the rings have room; those channels are returned.
std::vector<int> Emitter::end_step(Scope* scope, const Nest::Fold* fold) {
  std::vector<int> kept;
  if (fold && fold->has_products) {
    std::ranges::copy_if(held_[scope], std::back_inserter(kept), [&](int channel) {
      return std::ranges::any_of(fold->members, [&](const Nest::Member& member) {
        return member.product && (member.product->left_channel == channel ||
                                  member.product->right_channel == channel);
      });
    });
    if (std::ranges::any_of(kept, [&](int channel) { return layout_.rings[channel].slots == 1; }))
      kept.clear();
    code_.statement(scope, fmt::format("wait_for_products<{}>();", kept.empty() ? 0 : 1));
  }
  for (const int channel : held_[scope])
    code_.statement(scope,
                    fmt::format("c{}.release({});", channel, std::ranges::count(kept, channel)));
  return kept;
}

void Emitter::declare_sums(const Nest::Fold& fold, size_t k, Scope* scope, bool loops) {
  // Without a loop or a repair, the first instruction can overwrite them.
  Sums& sums = sums_[&fold.members[k]] = {code_.fresh_name(),
                                          !loops && fold.loop.members[k]->operands.size() == 1};
  code_.statement(
      scope, fmt::format("f32 {}[{}]{};", sums.name, points(schedule_, fold.members[k].span.tile),
                         sums.overwritten ? "" : " = {}"));
}

std::string Emitter::sum_at(const Nest::Member& member, const Point& point) const {
  const int column = member.product ? point[member.product->columns] : 0;
  return fmt::format("{}[{}]", sums_.at(&member).name,
                     column / 2 * 4 + point[nest_.rows] * 2 + column % 2);
}

void Emitter::read_sums(const Nest::Fold& fold, size_t k, const Point& point, Scope* scope) {
  const Nest::Member& member = fold.members[k];
  settle(scope);
  code_.statement(scope, fmt::format("pin({});", sums_.at(&member).name));
  for_each_point(member.span.tile, point, [&](const Point& at) {
    state(fold, k, at).value = code_.snapshot(scope, DType::F32, false, sum_at(member, at));
  });
}

/// Registers `first` to `first + count` along `axis`, rounded and paired, for both of the rows.
Values Emitter::pairs(const Term& term, Point point, int axis, int first, int count) {
  Values words;
  for (int pair = first; pair < first + count; pair += 2) {
    for (point[nest_.rows] = 0; point[nest_.rows] < 2; point[nest_.rows]++) {
      Values both;
      for (point[axis] = pair; point[axis] < pair + 2; point[axis]++) {
        const Value element = value(term, point);
        const auto exists = nest_.axes[axis].folded ? in_range(axis, point) : std::nullopt;
        both.push_back(exists ? code_.apply(Op::Select, DType::F32,
                                            {*exists, element, code_.literal(DType::F32, {})})
                              : element);
      }
      const bool is_wide = nest_.operands == DType::F32;
      if (is_wide) both.push_back({"thread"});
      words.push_back(code_.call(fmt::format("pair_{}", name_of(nest_.operands)),
                                 is_wide ? DType::U64 : DType::U32, both));
    }
  }
  return words;
}

/// ptxas 13.0 overwrites the registers of an operand that was made outside the loop that uses it.
/// So such an operand is made anew in each step, with a zero that ptxas can neither foresee nor
/// hoist.
std::string Emitter::fragment(const Nest::Product& product, const Point& point, int depth, int at,
                              Scope* scope) {
  Values words = pairs(product.left, point, depth, at / MatrixUnit::column_lanes,
                       nest_.depth() / MatrixUnit::column_lanes);
  if (words.size() == 2) {
    for (const Value& pair : Values(words))
      words.push_back(code_.define(DType::U32, false, pair.text + " >> 32", {pair}));
    for (Value& pair : std::span(words).first(2)) pair = code_.convert(DType::U32, pair);
  }
  for (Value& word : words) {
    if (word.scope == scope && scope->parent) continue;
    const Value slot = take(product.right_channel);
    const Value zero = code_.define(DType::U32, false,
                                    fmt::format("({} + u16({})) >> 31", slot.text, scope->counter),
                                    {slot, {.scope = scope}});
    word = code_.snapshot(scope, DType::U32, false, fmt::format("{} ^ {}", word.text, zero.text));
  }
  return fmt::format("Fragment{{{}}}", list(words));
}

void Emitter::multiply(const Nest::Fold& fold, std::span<const size_t> members, const Point& point,
                       Scope* scope) {
  const int depth = id_of(fold.loop.axis);
  std::vector<std::string> lines;
  for (const size_t k : members) {
    const Nest::Member& member = fold.members[k];
    const Nest::Product product = member.product.value_or(Nest::Product());
    const Sums& sums = sums_.at(&member);
    if (fold.loop.members[k]->operands.size() > 1) {
      read_sums(fold, k, point, scope);
      repair(fold, k, point);
      for_each_point(member.span.tile, point, [&](const Point& at) {
        code_.statement(scope,
                        fmt::format("{} = {};", sum_at(member, at), state(fold, k, at).value.text));
      });
    } else if (product.left && axes_[depth].loop) {
      settle(scope);
    }
    const auto is_transposed = [&](int channel) {
      return channel >= 0 && id_of(nest_.channels[channel].window.along) != depth;
    };
    const auto tile = [&](int channel, int at, bool is_left) {
      const int panel_bytes = layout_.rings[channel].rows * row_bytes;
      const bool transposed = is_transposed(channel);
      const int offset = transposed ? at * row_bytes
                                    : at / nest_.panel() * panel_bytes +
                                          at % nest_.panel() * row_bytes / nest_.panel();
      // Each group of warps has 64 rows of its own.
      const std::string own = is_left ? fmt::format(" + warp / {} * {}", MatrixUnit::warps,
                                                    transposed ? panel_bytes : 64 * row_bytes)
                                      : "";
      return fmt::format("Tile{{{}{}, {}, {}}}", take(channel).text, own, offset, panel_bytes);
    };
    const int64_t columns = schedule_[product.columns].tile();
    widths_.insert(static_cast<int>(columns));
    lines.insert(lines.begin(), fmt::format("pin({});", sums.name));
    for (int at = 0; at < schedule_[depth].tile(); at += nest_.depth()) {
      const std::string left = product.left ? fragment(product, point, depth, at, scope)
                                            : tile(product.left_channel, at, true);
      lines.push_back(fmt::format(
          "product_{}<{:d}, {:d}>({}, {}, {}, {:d});", name_of(nest_.operands),
          is_transposed(product.left_channel), is_transposed(product.right_channel), sums.name,
          left, tile(product.right_channel, at, false), at > 0 || !sums.overwritten));
    }
  }
  lines.insert(lines.begin() + std::ssize(members), "begin_products();");
  lines.emplace_back("commit_products();");
  for (std::string& line : lines) code_.statement(scope, std::move(line));
  for (const size_t k : members) {
    const Nest::Product product = fold.members[k].product.value_or(Nest::Product());
    used_.insert({{scope, product.left_channel}, {scope, product.right_channel}});
  }
}

/// Each warp sends its rows out a panel at a time.
void Emitter::send(const Term& access, const Window& window, Scope* scope) {
  if (access->id != window.access->id) {
    return for_each_point(nest_.span(access).tile, Point(axes_.size()),
                          [&](const Point& point) { store(access, point, scope); });
  }
  const int per_panel = nest_.panel() / MatrixUnit::column_lanes;
  for (int first = 0; first < schedule_[nest_.columns].points(); first += per_panel) {
    const Values words =
        pairs(access->operands[0], Point(axes_.size()), nest_.columns, first, per_panel);
    const Values at =
        corner(window, first * MatrixUnit::column_lanes, axes_[nest_.rows].warp * warp_rows);
    code_.statement(scope, fmt::format("outlet.send(maps + {}, {}, {{{}}});", nest_.channels.size(),
                                       list(at), list(words)));
  }
}

}  // namespace snell
