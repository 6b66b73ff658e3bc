// The algebra of scans: reading one at another index, and splitting its axis among jobs.
#include "algebra/scans.hpp"

#include <algorithm>
#include <bit>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

Expr first_position(const Expr& axis, bool reversed) { return reversed ? extent_of(axis) - 1 : 0; }

/// Whether a < b. It is compared in 32 bits where that is enough.
Term is_less(const Expr& a, const Expr& b) {
  const bool fits =
      std::max(a.max(), b.max()) < INT32_MAX && std::min(a.min(), b.min()) > INT32_MIN;
  const DType type = fits ? DType::I32 : DType::I64;
  return map(Op::LessThan, {cast(type, index_term(a)), cast(type, index_term(b))});
}

Term identity_of(Op op, DType type) { return literal(type, identity(op, type)); }

Term substitute_in_scan(const Term& old, const std::map<int, Expr>& axes) {
  const Expr& index = axes.at(id_of(old->index[0]));
  const Term position = index_term(index);
  if (position->axes.size() != 1 || !position->loaded.empty()) return nullptr;
  const Expr axis = position->axes[0];
  for (const Expr& other : old->axes) {
    if (other != old->index[0] && depends_on(index_term(axes.at(id_of(other))), axis))
      return nullptr;
  }
  const auto index_at = [&](const Expr& place) {
    return substitute(index, [&](const Atom& atom) {
      return atom.kind == Atom::Kind::Axis ? std::optional(place) : std::nullopt;
    });
  };
  const int64_t direction = step_of(index, axis);
  const bool reversed = is_reversed(old) != (direction < 0);
  const Expr first = first_position(axis, reversed);
  if (std::abs(direction) != 1 ||
      index_at(first) != first_position(old->index[0], is_reversed(old)))
    return nullptr;

  // Where a clamp holds the index still, its element must be taken only once.
  Term body = substitute(old->operands[0], axes);
  const int step = reversed ? -1 : 1;
  const Expr moved = (index - index_at(axis - step)) * (direction * step);
  if (moved != 1) {
    const Term is_new = map(Op::Or, {is_less((axis - first) * step, 1), is_less(0, moved)});
    body = map(Op::Select, {is_new, body, identity_of(old->op, old->type)});
  }
  return scan(old->op, axis, body, reversed);
}

struct Blocks {
  int64_t count;
  Expr length, left_over;
};

/// About so many equal blocks. Their length suits vector loads, so some elements may be left over.
Blocks blocks_of(const Expr& extent, int64_t parts) {
  constexpr int64_t alignment = 8;
  for (int64_t fewer = parts; 2 * fewer > parts; fewer--) {
    if (known_divisor(extent) % (fewer * alignment) == 0) return {fewer, extent / fewer, 0};
  }
  return {parts, extent / (parts * alignment) * alignment, extent % (parts * alignment)};
}

Form split_into_blocks(Form form, int64_t wanted_parts) {
  const Term root = form.stages[0];
  const std::vector<Term> scans = parts_of(root, Kind::Scan);
  const Expr axis = scans[0]->index[0];
  const bool reversed = is_reversed(scans[0]);
  const auto [parts, length, left_over] = blocks_of(extent_of(axis), wanted_parts);
  const int fresh = fresh_id(root);
  const Expr block = make_axis(fresh, parts), within = make_axis(fresh + 1, length),
             other = make_axis(fresh + 2, parts);
  // Blocks are numbered in the order of the scan.
  const Expr in_block =
      (reversed ? left_over + (parts - 1 - block) * length : block * length) + within;

  std::vector<Term> totals;
  for (const Term& each : scans) {
    std::vector<Expr> axes = each->axes;
    std::erase(axes, axis);
    axes.push_back(block);
    Term body = substitute(each->operands[0], {{id_of(axis), in_block}});
    // A fold does not compensate a product, whose error would then grow with the block's length.
    if (each->op == Op::Mul && is_float(each->type)) body = cast(DType::F64, body);
    totals.push_back(store(static_cast<int>(form.params.size()), {flatten(axes, extents_of(axes))},
                           fold(each->op, within, body)));
    form.params.push_back({body->type, extents_of(axes)});
  }
  const auto stage = [&](const Expr& along, const Expr& position, const Expr& blocks_before) {
    return rewrite(root, [&](const Term& t, Rewriter& self) {
      const std::map<int, Expr> moved = {{id_of(axis), position}};
      if (!t->has_scans) return substitute(t, moved);
      if (t->kind != Kind::Scan) return self.descend(t, moved);
      const Term& total =
          totals[std::ranges::find(scans, t->hash, &TermNode::hash) - scans.begin()];
      const Term earlier =
          map(Op::Select,
              {is_less(other, blocks_before),
               substitute(load(total->id, total->type, {total->index[0]}), {{id_of(block), other}}),
               identity_of(t->op, total->type)});
      return map(t->op, {cast(t->type, fold(t->op, other, earlier)),
                         scan(t->op, along, substitute(t->operands[0], moved), reversed)});
    });
  };
  form.stages = {group(totals), stage(within, in_block, block)};
  if (left_over != 0) {
    const Expr last = make_axis(fresh + 1, left_over);
    form.stages.push_back(stage(last, reversed ? last : length * parts + last, parts));
  }
  return form;
}

}  // namespace

bool can_run_scans(const Term& root) {
  if (!root->has_scans) return true;
  const std::vector<Term> scans = parts_of(root, Kind::Scan);
  const auto differs = [&](const Term& other) {
    return other->index[0] != scans[0]->index[0] || is_reversed(other) != is_reversed(scans[0]);
  };
  return !any_part(root, [&](const Term& t) {
    if (t->kind == Kind::Scan) return differs(t) || t->operands[0]->has_scans;
    return (t->kind == Kind::Fold && t->has_scans) ||
           (t->kind == Kind::Store && !t->index.back().constant());
  });
}

Term substitute_in_scans(const Term& term, const std::map<int, Expr>& axes) {
  bool possible = true;
  const Term result = rewrite(term, [&](const Term& t, Rewriter& self) {
    if (!t->has_scans) return substitute(t, axes);
    if (t->kind != Kind::Scan) return self.descend(t, axes);
    const Term moved = substitute_in_scan(t, axes);
    possible &= moved != nullptr;
    return moved ? moved : t;
  });
  return possible ? result : nullptr;
}

/// split-scan: spreads a few long rows over more jobs. One stage folds each block of a row. A
/// second scans each block, from the total of those before it, and a third scans what is left over.
std::vector<Form> split_scans(const Form& whole, const Derivation& derivation) {
  constexpr int64_t shortest_block = 128, most_parts = 512;
  const std::vector<Term> scans = parts_of(whole.stages[0], Kind::Scan);
  const auto multiplies = [](const Term& t) { return t->op == Op::Mul && is_float(t->type); };
  if (scans.empty() || (std::ranges::count(derivation.target.missing_types, DType::F64) > 0 &&
                        std::ranges::any_of(scans, multiplies)))
    return {};
  const int64_t length = typical(extent_of(scans[0]->index[0]));
  std::vector<Form> forms;
  for (auto parts = static_cast<int64_t>(
           std::bit_floor<uint64_t>(std::min(length / shortest_block, most_parts)));
       parts >= 4; parts /= 4)
    forms.push_back(split_into_blocks(whole, parts));
  return forms;
}

}  // namespace snell
