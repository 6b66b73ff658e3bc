// tuple: independent folds over the same range are fused into one loop, and share their loads.
#include <algorithm>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

bool can_share(const Term& a, const Term& b) {
  return (has_all_axes_of(a, b) || has_all_axes_of(b, a)) && !contains(a, b) && !contains(b, a);
}

Term merge(const Term& scope, const Term& a, const Term& b) {
  Loop loop = open(a, fresh_id(scope));
  std::vector<Term> members = loop.members;
  const size_t first = members.size();
  for (const Term& other : open(b, fresh_id(scope)).members) members.push_back(other);
  // Sort by the number of axes. That puts matrix products last, where they can overlap the next
  // step. A member has at least the axes of any whose accumulator it reads, so it stays after
  // those.
  loop.members = members;
  std::ranges::stable_sort(loop.members, {}, [](const Term& each) { return each->axes.size(); });
  const Term both = close(loop);
  const auto picked = [&](size_t k) {
    return pick(
        both, static_cast<int>(std::ranges::find(loop.members, members[k]) - loop.members.begin()));
  };
  return rewrite(scope, [&](const Term& t, Rewriter& self) {
    if (t->kind == Kind::Pick && same(t->operands[0], a)) return picked(t->id);
    if (t->kind == Kind::Pick && same(t->operands[0], b)) return picked(first + t->id);
    return t->height == 0 ? t : self.descend(t);
  });
}

/// Splits `a` into blocks if its two loops then have the extents of `b` and of a fold inside `b`.
Term match_blocks(const Term& scope, const Term& a, const Term& b) {
  const auto plain = as_plain(pick(a, 0), fresh_id(scope));
  if (!plain) return nullptr;
  for (const Term& inner : outer_folds(group(open(b, fresh_id(scope)).members))) {
    const Expr& size = extent_of(inner->index[0]);
    if (size.constant() && size * extent_of(b->index[0]) == extent_of(plain->axis)) {
      return replace(scope, pick(a, 0), in_blocks(*plain, offset_of(size)));
    }
  }
  return nullptr;
}

Term merge_one_pair(const Term& scope) {
  const std::vector<Term> folds = outer_folds(scope);
  for (const bool cut : {false, true}) {
    for (const Term& a : folds) {
      for (const Term& b : folds) {
        const bool same_range = same(a->operands[0], b->operands[0]) &&
                                same(a->operands[1], b->operands[1]) &&
                                extent_of(a->index[0]) == extent_of(b->index[0]);
        if (a == b || same_range == cut || !can_share(a, b)) continue;
        Term merged = cut ? match_blocks(scope, a, b) : merge(scope, a, b);
        if (merged && !same(merged, scope)) return merged;
      }
    }
  }
  return nullptr;
}

}  // namespace

Term merge_folds(const Term& root) {
  Term scope = root;
  for (size_t tries = 2 * outer_folds(root).size(); tries > 0; tries--) {
    const Term merged = merge_one_pair(scope);
    if (!merged) break;
    scope = merged;
  }
  return rewrite(scope, [&](const Term& t, Rewriter& self) {
    if (t->height < 2) return t;
    if (t->kind != Kind::Fold) return self.descend(t);
    Loop loop = open(t, fresh_id(scope));
    loop.members = merge_folds(group(loop.members))->operands;
    return close(loop);
  });
}

}  // namespace snell
