// Which values of a nest could go through shared memory, and how each could be copied there.
#include <ranges>

#include "schedule/nest.hpp"

namespace snell {
namespace {

using Use = Nest::Operand::Use;

/// Sets the operand's `order` and `loaded_bytes` from its largest load.
void find_order(const Nest& nest, Nest::Operand& operand) {
  const Nest::Access* widest = nullptr;
  for (const Nest::Access& access : nest.accesses) {
    const bool is_wider = !widest || access.total_bytes > widest->total_bytes;
    if (is_wider && contains(operand.term, access.term)) widest = &access;
  }
  if (widest) {
    operand.loaded_bytes = static_cast<int>(widest->element_bytes);
    for (const auto& [stride, axis] : widest->strides) operand.order.push_back(axis);
  }
  for_each_axis(operand.axes & ~(widest ? widest->span.tile : 0),
                [&](int axis) { operand.order.push_back(axis); });
}

bool rows_overlap(const Nest& nest, const Window& window) {
  const auto is_own = [&](const Nest::Access& x) { return same(x.term, window.access); };
  const Nest::Access& access = *std::ranges::find_if(nest.accesses, is_own);
  return std::ranges::any_of(access.strides,
                             [&](const auto& entry) {
                               return entry.second == id_of(window.across) &&
                                      entry.first * access.element_bytes < Rings::panel_bytes;
                             }) &&
         volume(access.term) * access.element_bytes > access.total_bytes;
}

/// The rows that a load stays within, if they follow each other along a free axis.
std::optional<Nest::Rows> find_rows(const Nest& nest, const Term& load) {
  const Term indices = group(load->loaded);
  if (load->kind != Kind::Load || indices->height > 0 ||
      (axes_of(indices) & ~nest.free_axes()) != 0)
    return std::nullopt;
  // A hosted stage's results are not there yet when the stream starts.
  const auto is_temporary = [&](const Term& x) {
    return std::cmp_greater_equal(x->id, nest.first_temporary);
  };
  if (std::ranges::any_of(parts_of(indices, Kind::Load), is_temporary)) return std::nullopt;
  const Param& param = nest.params[load->id];
  if (!param.constant || !numel(param.shape).constant()) return std::nullopt;
  const auto without = [&](bool folded) {
    return substitute(load->index[0], [&](const Atom& atom) -> std::optional<Expr> {
      const bool goes = atom.kind == Atom::Kind::Axis ? nest.axes[atom.id].folded == folded
                                                      : atom.kind == Atom::Kind::Loaded && !folded;
      return goes ? std::optional<Expr>(0) : std::nullopt;
    });
  };
  const Expr first = without(true);
  const Expr within = without(false) - offset_of(first);
  if (within.constant() || first + within != load->index[0]) return std::nullopt;
  Nest::Rows rows{.param = load->id, .element_bytes = static_cast<int>(size_of(load->type))};
  for (const int id : nest.job_order) {
    const int64_t step = slope(index_term(first), nest.variable(id)).value_or(0);
    if (step > 0 && (rows.length == 0 || step < rows.length))
      std::tie(rows.axis, rows.length) = std::pair(id, step);
  }
  if (rows.length == 0 || has(axes_of(indices), rows.axis)) return std::nullopt;
  if (!load->loaded.empty()) rows.chosen = axes_of(indices);
  const int64_t skipped = offset_of(first) % rows.length;
  rows.start = first - skipped;
  const int64_t bytes = numel(param.shape).max() * static_cast<int64_t>(size_of(param.type));
  const bool fits = skipped + within.min() >= 0 && skipped + within.max() < rows.length &&
                    rows.start.min() >= 0 &&
                    (rows.start.max() + rows.length) * rows.element_bytes <= bytes;
  const bool is_aligned = known_divisor(rows.start) % unit_of(load->type) == 0;
  return fits && is_aligned ? std::optional(rows) : std::nullopt;
}

/// Marks the outer folds that vary from tile to tile, and says whether all of them can wait.
bool mark_waiting_folds(Nest& nest) {
  bool possible = true;
  for (const Term& closed : outer_folds(nest.root)) {
    if (closed->axes.empty()) continue;
    Nest::Fold& fold = nest.folds.at(closed->hash);
    fold.can_wait = true;
    possible &= std::ranges::none_of(fold.loop.members, [](const Term& member) {
      return member->stateful || member->operands.size() > 1;
    });
    possible &= std::ranges::none_of(nest.folds, [&](const auto& other) {
      return contains(group(other.second.loop.members), closed);
    });
  }
  return possible;
}

/// The first result as an operand, which may leave through shared memory.
void add_result(Nest& nest) {
  const Term& store = nest.root->operands[0];
  const Term& value = store->operands[0];
  // A member of a fold may vary with fewer axes than the fold does.
  const Axes axes = nest.span(value).tile;
  if (nest.columns < 0 || store->write != Write::Set || axes != nest.span(store).tile ||
      !has(axes, nest.rows) || !has(axes, nest.columns) || store->operands[1]->height > 0 ||
      !store->loaded.empty())
    return;
  Nest::Access& access = *std::ranges::find(nest.accesses, store, &Nest::Access::term);
  access.operand = static_cast<int>(nest.operands.size());
  Nest::Operand& result = nest.operands.emplace_back(
      Nest::Operand{.term = store, .use = Use::Result, .axes = axes, .copied = value});
  for (const auto& [stride, axis] : access.strides) result.order.push_back(axis);
  std::ranges::stable_partition(result.order,
                                [&](int x) { return x == nest.rows || x == nest.columns; });

  // A copy engine takes it in panels of halves. Other results then have to be small.
  const DType type = nest.params[store->id].type;
  const auto window = as_window(store, type, nest.variable(nest.columns), nest.variable(nest.rows));
  const auto is_large = [&](const Term& x) { return has(axes_of(x), nest.columns); };
  if (window && id_of(window->along) == nest.columns && is_number(store->operands[1], 1) &&
      type == nest.instruction->operand && size_of(type) == 2 &&
      std::ranges::count_if(nest.root->operands, is_large) == 1)
    result.window = window;
}

void mark_gathered_axes(Nest& nest) {
  for (const int id : nest.job_order) {
    Nest::Axis& axis = nest.axes[id];
    axis.is_gathered =
        std::ranges::all_of(nest.operands,
                            [&](const Nest::Operand& x) {
                              return x.own != id || (x.window && x.window->gathered &&
                                                     id_of(x.window->across) == id);
                            }) &&
        axis.role >= Nest::Role::Rows;
  }
}

Nest::Needs needs_of(const Nest& nest, const Term& term) {
  Nest::Needs needs;
  walk(term, [&](const Term& t) {
    if (t->kind == Kind::Fold) needs.folds.push_back(t);
    if (const auto found = nest.scalar_operands.find(t->hash); found != nest.scalar_operands.end())
      needs.operands.push_back(found->second);
    return t->kind != Kind::Fold && t->kind != Kind::Running && t->kind != Kind::Previous;
  });
  return needs;
}

void add_operand(Nest& nest, const Term& term, Axes users) {
  const auto [entry, is_new] = nest.scalar_operands.try_emplace(term->hash, nest.operands.size());
  if (is_new) nest.operands.push_back({.term = term, .axes = axes_of(term), .copied = term});
  nest.operands[entry->second].users |= users;
}

/// Threads that compute a left operand in their registers may find its loads in shared memory.
void add_loads_of_left_operands(Nest& nest) {
  for (const Nest::Operand& left : std::vector(nest.operands)) {
    const auto skips_steps = [&](const auto& entry) {
      return entry.second.axis == left.depth && entry.second.loop.bounded();
    };
    if (left.is_unpacked && std::ranges::none_of(nest.folds, skips_steps)) add_strips(nest, left);
    if (left.use != Use::Left || left.window || !left.copied || !nest.instruction->takes_registers)
      continue;
    for (const Term& load : parts_of(left.term, Kind::Load)) {
      if (axes_of(load) == left.axes && load->type != DType::Bool)
        add_operand(nest, load, left.axes);
    }
  }
}

void describe_copies(const Nest& nest, Nest::Operand& operand) {
  find_order(nest, operand);
  // A tile has only one element of such an axis.
  if (operand.use == Use::Scalar)
    std::ranges::stable_partition(
        operand.order, [&](int axis) { return nest.axes[axis].role != Nest::Role::Single; });
  if (operand.use == Use::Scalar && operand.order.size() > 1) {
    operand.window = operand_window(operand.term, nest.variable(operand.order[1]),
                                    nest.variable(operand.order[0]), false);
  }
  operand.rows_overlap = operand.window && rows_overlap(nest, *operand.window);
}

}  // namespace

void add_operands(Nest& nest, const Term& term, Axes users) {
  const auto is_load = [](const Term& t) { return t->kind == Kind::Load; };
  walk(term, [&](const Term& t) {
    const Axes axes = axes_of(t);
    // In a fold, what does not vary with the fold's axis stays in registers.
    const bool varies = (users & ~nest.free_axes()) == 0 ? axes != 0 : has(axes, last_axis(users));
    if (!varies) return false;
    if (t->stateful || t->height > 0 || t->has_scans || (axes == users && !is_load(t)))
      return t->kind == Kind::Map || t->kind == Kind::Scan;
    if (t->type != DType::Bool && any_part(t, is_load)) add_operand(nest, t, users);
    return false;
  });
}

void describe_operands(Nest& nest) {
  const bool can_stream = nest.is_last_stage && !nest.instruction && !nest.condition &&
                          nest.scans.empty() && mark_waiting_folds(nest);
  for (const Nest::Access& access : nest.accesses) {
    const auto rows = can_stream ? find_rows(nest, access.term) : std::nullopt;
    if (!rows) continue;
    add_operand(nest, access.term, 0);
    nest.operands[nest.scalar_operands.at(access.term->hash)].rows = rows;
  }
  if (nest.instruction) {
    add_result(nest);
    add_loads_of_left_operands(nest);
  }
  for (Nest::Operand& operand : nest.operands) {
    if (operand.use != Use::Result && !operand.strip) describe_copies(nest, operand);
  }
  if (nest.instruction) mark_gathered_axes(nest);
  for (const Term& store : nest.root->operands) nest.needs.push_back(needs_of(nest, store));
  for (Nest::Scan& scan : nest.scans) scan.needs = needs_of(nest, scan.term);
  for (auto& [hash, fold] : nest.folds) {
    for (size_t k = 0; k < fold.members.size(); k++) {
      Nest::Member& member = fold.members[k];
      std::vector<Term> terms = fold.loop.members[k]->operands;
      if (member.multiplies()) terms.erase(terms.begin());
      for (const Nest::Product& product : member.products | std::views::reverse)
        terms.insert(terms.begin(), nest.operands[product.left].term);
      member.needs = needs_of(nest, group(terms));
      for (size_t earlier = 0; earlier < k && fold.loop.members[k]->stateful; earlier++) {
        const Term state = state_of(Kind::Running, fold.loop.members[earlier], fold.loop.axis);
        if (contains(fold.loop.members[k], state)) member.reads.push_back(earlier);
      }
    }
  }
}

}  // namespace snell
