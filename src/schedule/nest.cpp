#include "schedule/nest.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>

namespace snell {
namespace {

using Span = Nest::Span;

/// A bound that is loaded is unknown until the program runs; the search measures the real one.
constexpr int64_t assumed_loaded_length = 512;

bool has_load(const Term& term) {
  bool found = false;
  walk(term, [&](const Term& t) { return !(found |= t->kind == Kind::Load); });
  return found;
}

class Analysis {
 public:
  explicit Analysis(Nest& nest) : nest_(nest) {
    for (const Expr& axis : nest.root->axes) add_axis(extent_of(axis));
    for (const Term& store : nest.root->operands) {
      visit(store);
      for_each_axis(axes_in(store->index.back()),
                    [&](int axis) { nest.axes[axis].ordered = true; });
    }
    nest.work.assign(work_.begin(), work_.end());
    for (const auto& [hash, users] : users_) {
      const Span& own = nest.spans.at(hash);
      if (users.spread != own.spread) nest.reused.emplace_back(own, users);
    }
    order_axes();
  }

 private:
  int add_axis(const Expr& extent) {
    if (std::ssize(nest_.axes) == max_axes) fail("a kernel has more than {} axes", max_axes);
    nest_.axes.push_back({extent, std::max<int64_t>(typical(extent), 1)});
    return static_cast<int>(nest_.axes.size()) - 1;
  }

  static Axes axes_in(const Expr& e) {
    Axes axes = 0;
    for_each_atom(e, [&](const AtomPtr& atom) {
      axes |= atom->kind == Atom::Kind::Axis ? only(atom->id) : 0;
    });
    return axes;
  }

  void add_work(const Span& span, double cost) {
    work_[span] += cost;
    for_each_axis(span.spread, [&](int axis) { nest_.axes[axis].meets |= span.spread; });
  }

  Span visit(const Term& term) {
    if (const auto found = nest_.spans.find(term->hash); found != nest_.spans.end())
      return found->second;
    return nest_.spans[term->hash] = analyse(term);
  }

  Span analyse(const Term& term) {
    if (term->kind == Kind::Running || term->kind == Kind::Previous)
      return states_.at(mix(member_key(term), hash(term->index[0])));
    if (term->kind == Kind::Pick) {
      const Nest::Member& member = open_fold(term->operands[0]).members[term->id];
      return {member.span.tile,
              member.deferred ? member.span.spread : member.span.spread & ~member.over};
    }
    Span span;
    for (const Expr& e : term->index) span = span | Span{axes_in(e), axes_in(e)};
    for (const Term& child : term->loaded) span = span | visit(child);
    for (const Term& child : term->operands) span = span | visit(child);
    for (const Term& child : term->operands) {
      if (child->kind != Kind::Literal) users_[child->hash] = users_[child->hash] | span;
    }
    add_work(span, term->kind == Kind::Map ? cost_of(term) : term->kind == Kind::Index ? 1 : 0);
    if (term->kind == Kind::Load || term->kind == Kind::Store) add_access(term, span);
    return span;
  }

  static double cost_of(const Term& map) {
    const bool converts =
        map->op == Op::Cast && is_float(map->type) != is_float(map->operands[0]->type);
    return converts ? 2 : info(map->op).cost;
  }

  const Nest::Fold& open_fold(const Term& closed) {
    if (const auto found = nest_.folds.find(closed->hash); found != nest_.folds.end())
      return found->second;
    const int axis = add_axis(extent_of(closed->index[0]));
    Nest::Fold fold{open(closed, axis), {}};
    describe_axis(nest_.axes[axis], closed, fold.loop);
    visit(fold.loop.begin);
    visit(fold.loop.end);
    const std::vector<Term> factors = defer_factors(fold.loop);
    for (const Term& member : fold.loop.members) {
      const size_t k = fold.members.size();
      const Span body = visit(member->operands[0]) | Span{only(axis), only(axis)};
      const Axes inherited =
          factors[k] ? open_fold(factors[k]->operands[0]).members[factors[k]->id].over : 0;
      const Span state{body.tile & ~only(axis), body.spread};
      fold.members.push_back(
          {state, only(axis) | inherited, deferred_.contains(mix(closed->hash, k))});
      states_[mix(member_key(member), hash(fold.loop.axis))] = state;
      if (member->operands.size() > 1)
        ensure((visit(member->operands[1]).tile & ~state.tile) == 0,
               "a repair has an axis that its member lacks");
      // A sum takes its last product for nothing.
      add_work(body, member->op == Op::Add && is_map(member->operands[0], Op::Mul) ? 0 : 1);
    }
    return nest_.folds.emplace(closed->hash, std::move(fold)).first->second;
  }

  static void describe_axis(Nest::Axis& axis, const Term& closed, const Loop& loop) {
    axis.folded = true;
    for (const Expr& outer : closed->axes) axis.around |= only(id_of(outer));
    if (!loop.bounded()) return;
    const bool is_loaded = has_load(loop.begin) || has_load(loop.end);
    axis.length = is_loaded ? std::min(axis.length, assumed_loaded_length) : (axis.length + 1) / 2;
  }

  /// For each member, the inner sum that can be left in parts, if there is one.
  std::vector<Term> defer_factors(const Loop& loop) {
    std::unordered_map<Hash, int> uses;
    walk(group(loop.members), [&](const Term& t) {
      for (const Term& child : t->operands) uses[child->hash]++;
      for (const Term& child : t->loaded) uses[child->hash]++;
      return true;
    });
    const auto is_plain_sum = [](const Term& member) {
      return member->op == Op::Add && member->operands.size() == 1;
    };
    const std::function<Term(const Term&)> find = [&](const Term& t) -> Term {
      if (uses[t->hash] != 1 || !depends_on(t, loop.axis)) return nullptr;
      if (t->kind == Kind::Pick) {
        const auto members = std::span(t->operands[0]->operands).subspan(2);
        const bool reads_state =
            std::ranges::any_of(members, [](const Term& m) { return m->stateful; });
        return is_plain_sum(members[t->id]) && !reads_state ? t : nullptr;
      }
      if (!is_map(t, Op::Mul)) return nullptr;
      const Term left = find(t->operands[0]);
      return left ? left : find(t->operands[1]);
    };
    std::vector<Term> factors;
    for (const Term& member : loop.members) {
      const Term& factor =
          factors.emplace_back(is_plain_sum(member) ? find(member->operands[0]) : nullptr);
      if (factor) deferred_.insert(mix(factor->operands[0]->hash, factor->id));
    }
    return factors;
  }

  /// Strides are found by trying the index, so that any expression has one.
  void add_access(const Term& term, const Span& span) {
    const Param& param = nest_.params[term->id];
    Nest::Access access{span, term->id, static_cast<double>(size_of(param.type)),
                        typical_bytes(param)};
    for_each_axis(span.tile, [&](int axis) {
      const Expr variable = make_axis(axis, nest_.axes[axis].extent);
      const auto offset = [&](int64_t position) {
        return evaluate(term->index[0], [&](const Atom& atom) -> int64_t {
          if (atom.kind == Atom::Kind::Symbol) return offset_of(atom.a);
          if (atom.kind == Atom::Kind::Axis) return atom.id == axis ? position : 0;
          constexpr int64_t scattered = 64;
          return depends_on(term_of(atom), variable) ? position * scattered : 0;
        });
      };
      const int64_t far = std::clamp<int64_t>(nest_.axes[axis].length - 1, 1, 63);
      const auto mean =
          static_cast<double>(std::abs(offset(far) - offset(0))) / static_cast<double>(far);
      const int64_t near = offset(1) - offset(0);
      access.strides.emplace_back(near == 0 ? mean : static_cast<double>(std::abs(near)), axis);
      if (near == 1) access.contiguous |= only(axis);
    });
    std::ranges::sort(access.strides);
    nest_.accesses.push_back(std::move(access));
  }

  void order_axes() {
    std::vector<double> contiguity(nest_.axes.size());
    std::vector<double> bytes(nest_.axes.size());
    for (const Nest::Access& access : nest_.accesses) {
      double touched = access.element_bytes;
      for (const auto& [stride, axis] : access.strides)
        touched *= static_cast<double>(nest_.axes[axis].length);
      for (const auto& [stride, axis] : access.strides) {
        contiguity[axis] += stride > 0 ? touched / std::max(stride, 1.0) : 0;
        bytes[axis] = std::max(bytes[axis], touched);
      }
    }
    nest_.lane_order.resize(nest_.axes.size());
    std::iota(nest_.lane_order.begin(), nest_.lane_order.end(), 0);
    nest_.job_order.assign(nest_.lane_order.begin(),
                           nest_.lane_order.begin() + std::ssize(nest_.root->axes));
    std::ranges::stable_sort(nest_.lane_order, {}, [&](int axis) { return -contiguity[axis]; });
    // Neighbouring jobs then share the largest operand, while it is in the cache.
    std::ranges::stable_sort(nest_.job_order, {},
                             [&](int axis) { return nest_.axes[axis].ordered ? 1 : -bytes[axis]; });
  }

  Nest& nest_;
  std::map<Span, double> work_;
  std::map<Hash, Span> users_;
  std::unordered_map<Hash, Span> states_;  ///< By member and axis.
  std::unordered_set<Hash> deferred_;      ///< By fold and member.
};

}  // namespace

Nest::Nest(std::vector<Param> params, const Term& stage)
    : params(std::move(params)), root(renumber(stage)) {
  const Analysis analysis(*this);
}

}  // namespace snell
