// The rules for axes: one becomes two, and several become one.
#include <algorithm>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

bool is_ordered(const Term& root, const Expr& axis) {
  const auto runs_along = [&](const Term& t) {
    return t->kind == Kind::Scan && t->index[0] == axis;
  };
  return mentions(root->operands[0]->index.back(), axis) ||
         (root->has_scans && any_part(root, runs_along));
}

/// How far the first store moves with the first step along the axis.
Expr stride_of(const Term& root, const Expr& axis) {
  const auto at = [&](int64_t position) {
    return substitute(root->operands[0]->index[0], [&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind == Atom::Kind::Symbol) return std::nullopt;
      return atom.kind == Atom::Kind::Axis && atom.id == id_of(axis) ? position : 0;
    });
  };
  return at(1) - at(0);
}

}  // namespace

/// split-axes: a free axis that an index divides by a constant becomes two axes.
Term split_free_axes(const Term& root) {
  for (const Expr& axis : root->axes) {
    const auto size = is_ordered(root, axis) ? std::nullopt : block_size(root, axis);
    if (!size) continue;
    std::map<int, Expr> axes;
    for (const Expr& other : root->axes)
      axes[id_of(other)] = make_axis(2 * id_of(other), extent_of(other));
    axes[id_of(axis)] = make_axis(2 * id_of(axis), extent_of(axis) / *size) * *size +
                        make_axis(2 * id_of(axis) + 1, *size);
    return split_free_axes(renumber(substitute(root, axes)));
  }
  return root;
}

/// merge-axes: free axes i and j become one, if every index uses them only as i · extent(j) + j.
Term merge_free_axes(const Term& root) {
  for (const Expr& high : root->axes) {
    for (const Expr& low : root->axes) {
      if (high == low || is_ordered(root, high) || is_ordered(root, low) ||
          stride_of(root, high) != stride_of(root, low) * extent_of(low))
        continue;
      const Expr both = make_axis(id_of(low), extent_of(high) * extent_of(low));
      const Term merged = substitute(root, {{id_of(high), 0}, {id_of(low), both}});
      if (same(substitute(merged, {{id_of(low), high * extent_of(low) + low}}), root))
        return merge_free_axes(renumber(merged));
    }
  }
  return root;
}

/// merge-axes: so do the axes of a reduction and of another one that is all of its body.
Term merge_folded_axes(const Term& root) {
  return rewrite(root, [](const Term& t, Rewriter& self) {
    if (t->height < 2) return t;
    Term done = self.descend(t);
    const int id = fresh_id(done);
    const auto outer = as_plain(done, id);
    const auto inner = outer ? as_plain(outer->body, id + 1) : std::nullopt;
    if (!inner || inner->op != outer->op) return done;
    const Expr &high = outer->axis, &low = inner->axis;
    const Expr both = make_axis(id_of(low), extent_of(high) * extent_of(low));
    const Term merged = substitute(inner->body, {{id_of(high), 0}, {id_of(low), both}});
    return same(substitute(merged, {{id_of(low), high * extent_of(low) + low}}), inner->body)
               ? fold(outer->op, both, merged)
               : done;
  });
}

/// Of these free axes, the one that the first store has the shortest stride along, and those that
/// follow on from it in memory.
std::vector<Expr> adjacent_in_store(const Term& root, std::vector<Expr> axes) {
  std::ranges::stable_sort(axes, {},
                           [&](const Expr& axis) { return typical(stride_of(root, axis)); });
  const auto gap = std::ranges::adjacent_find(axes, [&](const Expr& low, const Expr& high) {
    return stride_of(root, high) != stride_of(root, low) * extent_of(low);
  });
  return {axes.begin(), gap == axes.end() ? gap : gap + 1};
}

/// Makes these free axes one, which comes last, even if indices must then divide it.
Term join_free_axes(const Term& root, std::vector<Expr> axes) {
  std::ranges::stable_sort(axes, {},
                           [&](const Expr& axis) { return -typical(stride_of(root, axis)); });
  return renumber(without_digits(root, make_axis(fresh_id(root), numel(extents_of(axes))), axes));
}

}  // namespace snell
