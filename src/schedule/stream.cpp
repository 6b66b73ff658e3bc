// What a streamed form needs: constants that lie in whole rows, folds that can be finished apart
// from their loop, and room for all that in half of a unit's shared memory.
#include <algorithm>

#include "schedule/schedule.hpp"

namespace snell {
namespace {

constexpr int copy_unit = 16;

int64_t aligned(int64_t bytes) { return (bytes + copy_unit - 1) / copy_unit * copy_unit; }

/// The rows that a load stays within, if they follow each other along a free axis.
std::optional<Nest::Rows> find_rows(const Nest& nest, const Term& load) {
  const Param& param = nest.params[load->id];
  if (!param.constant || !load->loaded.empty() || !numel(param.shape).constant())
    return std::nullopt;
  const auto without = [&](bool folded) {
    return substitute(load->index[0], [&](const Atom& atom) -> std::optional<Expr> {
      const bool goes = atom.kind == Atom::Kind::Axis && nest.axes[atom.id].folded == folded;
      return goes ? std::optional<Expr>(0) : std::nullopt;
    });
  };
  const Expr first = without(true);
  const Expr within = without(false) - offset_of(first);
  if (within.constant() || first + within != load->index[0]) return std::nullopt;
  Nest::Rows rows{.param = load->id, .element_bytes = static_cast<int>(size_of(load->type))};
  for (const int id : nest.job_order) {
    const int64_t step = slope(index_term(first), nest.variable(id)).value_or(0);
    if (!mentions(first, nest.variable(id))) return std::nullopt;
    if (step > 0 && (rows.length == 0 || step < rows.length))
      std::tie(rows.axis, rows.length) = std::pair(id, step);
  }
  if (rows.length == 0) return std::nullopt;
  const int64_t skipped = offset_of(first) % rows.length;
  rows.start = first - skipped;
  const int64_t bytes = numel(param.shape).max() * static_cast<int64_t>(size_of(param.type));
  const bool fits = skipped + within.min() >= 0 && skipped + within.max() < rows.length &&
                    rows.start.min() >= 0 &&
                    (rows.start.max() + rows.length) * rows.element_bytes <= bytes;
  return fits && known_divisor(rows.start) * rows.element_bytes % copy_unit == 0
             ? std::optional(rows)
             : std::nullopt;
}

/// Marks the outer folds that vary from tile to tile, and says whether all of them can wait.
bool park_folds(Nest& nest) {
  bool possible = true;
  for (const Term& closed : outer_folds(nest.root)) {
    if (closed->axes.empty()) continue;
    Nest::Fold& fold = nest.folds.at(closed->hash);
    fold.parked = true;
    possible &= std::ranges::none_of(fold.loop.members, [](const Term& member) {
      return member->stateful || member->operands.size() > 1;
    });
    possible &= std::ranges::none_of(nest.folds, [&](const auto& other) {
      return contains(group(other.second.loop.members), closed);
    });
  }
  return possible;
}

}  // namespace

void find_stream(Nest& nest, size_t first_local) {
  for (size_t param = first_local; param < nest.params.size(); param++) {
    nest.locals[static_cast<int>(param)] = nest.local_bytes;
    nest.local_bytes +=
        aligned(std::min<int64_t>(numel(nest.params[param].shape).max(), INT32_MAX) *
                static_cast<int64_t>(size_of(nest.params[param].type)));
  }
  if (nest.pace != Nest::Pace::Streamed || !park_folds(nest)) return;
  for (Nest::Access& access : nest.accesses) {
    const auto rows = access.stores ? std::nullopt : find_rows(nest, access.term);
    if (rows) nest.streamed.emplace(access.term->hash, *rows);
  }
}

Expr first_of_rows(const Nest& nest, const Schedule& schedule, const Nest::Rows& rows,
                   std::span<const int> point) {
  return substitute(rows.start, [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != Atom::Kind::Axis || atom.id == rows.axis) return std::nullopt;
    return (atom.a == schedule[atom.id].tile() ? 0 : nest.variable(atom.id)) + point[atom.id];
  });
}

/// Says what stands in the way, if anything does.
static const char* place_copies(const Nest& nest, const Schedule& schedule, Layout& layout) {
  for (const auto& [load, rows] : nest.streamed) {
    Shape others(nest.job_order.size(), 1);
    for (const int id : nest.job_order) {
      if (id == rows.axis) continue;
      others[id] = schedule[id].points();
      if (others[id] != schedule[id].tile() || nest.axes[id].length % schedule[id].tile() != 0)
        return "a copy would differ from thread to thread";
    }
    for (int64_t number = 0; number < numel(others).max(); number++) {
      std::vector<int> point;
      for (const Expr& digit : unflatten(number, others)) point.push_back(digit.max());
      Layout::Copy copy{rows, layout.slot_bytes};
      copy.rows.start = first_of_rows(nest, schedule, rows, point);
      if (std::ranges::find(layout.copies, copy.rows, &Layout::Copy::rows) != layout.copies.end())
        continue;
      layout.copies.push_back(copy);
      layout.slot_bytes += schedule[rows.axis].tile() * rows.length * rows.element_bytes;
    }
  }
  return nullptr;
}

const char* lay_out_stream(const Nest& nest, const Schedule& schedule, const Target& target,
                           Layout& layout) {
  constexpr double most_for_earlier_stages = 1024;
  constexpr int64_t most_parked = 128;
  if (layout.warps > StreamUnit::warps) return "it needs more warps than a stream has";
  layout.warps = StreamUnit::warps;
  int64_t volume = 1;
  for (const int id : nest.job_order) {
    if (nest.axes[id].ordered || schedule[id].serial > 1) return "a stream sets its own loops";
    if (nest.pace == Nest::Pace::Streamed && !nest.axes[id].extent.constant())
      return "its tiles are divided among the units ahead of time";
    volume *= schedule[id].tile();
    layout.tiles *= (nest.axes[id].length + schedule[id].tile() - 1) / schedule[id].tile();
  }
  if (nest.pace == Nest::Pace::Alone)
    return layout.shared_bytes > most_for_earlier_stages ? "it needs too much shared memory"
                                                         : nullptr;
  if (nest.streamed.empty()) return "it has nothing to stream";
  if (volume > most_parked) return "a tile is too large to be finished by a thread each";
  if (const char* problem = place_copies(nest, schedule, layout)) return problem;
  layout.round = static_cast<int>(std::min(most_parked / volume, layout.tiles));
  for (const auto& [hash, fold] : nest.folds) {
    for (size_t k = 0; fold.parked && k < fold.members.size(); k++) {
      const Nest::Member& member = fold.members[k];
      layout.shared_bytes +=
          static_cast<double>(aligned(parked_rows(schedule, member, layout.round) *
                                      places(schedule, member.over, &Digits::warps) *
                                      static_cast<int64_t>(size_of(fold.loop.members[k]->type))));
    }
  }
  const auto taken = static_cast<int64_t>(std::max(layout.shared_bytes, most_for_earlier_stages));
  layout.stream_offset = (nest.local_bytes + taken + 127) / 128 * 128;
  // Each slot has two barriers.
  layout.slots = std::min<int64_t>(
      (target.stream.shared_bytes - layout.stream_offset) / (layout.slot_bytes + 16), 32);
  return layout.slots < 2 ? "it needs too much shared memory" : nullptr;
}

}  // namespace snell
