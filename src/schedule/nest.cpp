#include "schedule/nest.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "algebra/pairs.hpp"

namespace snell {
namespace {

using Span = Nest::Span;
using Role = Nest::Role;
using Use = Nest::Operand::Use;

Nest::Addends addends_of(const Loop& loop) {
  using enum Nest::Addends;
  Nest::Addends strictest = None;
  for (const Term& member : loop.members) {
    if (member->op != Op::Add || !is_float(member->type)) continue;
    const Term& body = member->operands[0];
    const auto is_reused = [&](const Term& factor) {
      return depends_on(factor, loop.axis) && factor->axes.size() < body->axes.size();
    };
    const auto reused =
        is_map(body, Op::Mul) ? std::ranges::count_if(body->operands, is_reused) : 0;
    if (reused == 2) return Products;
    strictest = std::max(strictest, reused == 1 || member->operands.size() > 1 ? Weighted : Plain);
  }
  return strictest;
}

/// The longest run of elements along the axis that is always adjacent, aligned, and guarded alike.
int aligned_run(const Term& access, const Expr& axis) {
  const Term guard = access->kind == Kind::Store ? access->operands[1] : number(DType::Bool, 1);
  for (auto width = static_cast<int>(std::gcd(known_divisor(extent_of(axis)), 16)); width > 1;
       width /= 2) {
    if (moves_in_runs(access->index[0], guard, axis, width)) return width;
  }
  return 1;
}

/// The first part of every store's guard, if that only reads temporaries at fixed places.
Term common_flag(const Term& root, size_t first_temporary) {
  const auto first_part = [](const Term& store) {
    const Term& guard = store->operands[1];
    return is_map(guard, Op::And) ? guard->operands[0] : guard;
  };
  Term flag = first_part(root->operands[0]);
  const std::vector<Term> loads = parts_of(flag, Kind::Load);
  const bool is_flag =
      flag->axes.empty() && flag->height == 0 && !loads.empty() &&
      std::ranges::all_of(
          loads, [&](const Term& x) { return static_cast<size_t>(x->id) >= first_temporary; }) &&
      std::ranges::all_of(root->operands, [&](const Term& x) { return same(first_part(x), flag); });
  return is_flag ? flag : nullptr;
}

class Analysis {
 public:
  Analysis(Nest& nest, int64_t bounded_length) : nest_(nest), bounded_length_(bounded_length) {
    for (const Expr& axis : nest.root->axes) add_axis(extent_of(axis));
    nest.job_order.resize(nest.axes.size());
    if (nest.instruction) nest.axes[nest.rows].role = Role::Rows;
    for (const Term& store : nest.root->operands) {
      add_operands(nest, store->operands[0], axes_of(store));
      visit(store);
      for_each_axis(axes_in(store->index.back()),
                    [&](int axis) { nest.axes[axis].ordered = true; });
    }
    nest.work.assign(work_.begin(), work_.end());
    for (const auto& [hash, reuse] : reuses_) {
      if (reuse.users.spread != reuse.span.spread) nest.reused.push_back(reuse);
    }
    order_axes();
    if (nest.instruction) arrange_for_products();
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

  /// The binary digits of a tile's depth that a term of an unpacked operand varies with.
  uint32_t digits_used(const Term& term) {
    if (const auto found = digits_.find(term->hash); found != digits_.end()) return found->second;
    uint32_t digits = 0;
    for (const Term& child : term->operands) digits |= digits_used(child);
    for (const Term& child : term->loaded) digits |= digits_used(child);
    for (const Expr& index : term->index) {
      const auto at = [&](int64_t place) { return typical_at(index, variable(unpacking_), place); };
      for (uint32_t digit = 1; digit < Rings::longest_side; digit *= 2)
        digits |= at(digit) != at(0) ? digit : 0;
    }
    return digits_[term->hash] = digits;
  }

  Nest::Work work_of(const Span& span, const Term& term) {
    if (!term || unpacking_ < 0 || !has(span.tile, unpacking_)) return {span, operand_};
    return {span, operand_, unpacking_, ~digits_used(term)};
  }

  void add_work(const Span& span, double cost, const Term& term = nullptr) {
    work_[work_of(span, term)] += cost;
    // A product's right operand is never spread over the threads as the schedule says.
    if (operand_ >= 0 && nest_.operands[operand_].use == Use::Right) return;
    for_each_axis(span.spread, [&](int axis) { nest_.axes[axis].meets |= span.spread; });
  }

  Span visit(const Term& term) {
    if (const auto found = nest_.spans.find(term->hash); found != nest_.spans.end())
      return found->second;
    const int outer = operand_;
    const auto own = nest_.scalar_operands.find(term->hash);
    if (outer < 0 && own != nest_.scalar_operands.end()) operand_ = own->second;
    const Span span = analyse(term);
    operand_ = outer;
    return nest_.spans[term->hash] = span;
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
      if (child->kind == Kind::Literal) continue;
      Nest::Reuse& reuse = reuses_[child->hash];
      reuse = {visit(child), reuse.users | span, operand_};
    }
    nest_.has_dots |= is_map(term, Op::Dot);
    if (term->kind == Kind::Scan) add_scan(term, span);
    if (nest_.instruction && term->kind == Kind::Map && is_float(term->type) &&
        info(term->op).cost > 10)
      nest_.slow_functions.push_back(span);
    add_work(span,
             term->kind == Kind::Map     ? cost_of(term)
             : term->kind == Kind::Index ? 1
                                         : 0,
             term);
    if (term->kind == Kind::Load || term->kind == Kind::Store) add_access(term, span);
    return span;
  }

  void add_scan(const Term& term, const Span& span) {
    const int axis = id_of(term->index[0]);
    const int words = term->op == Op::Mul && term->type == DType::F32 ? 2 : 1;
    nest_.axes[axis].ordered = nest_.axes[axis].scanned = true;
    nest_.scans.push_back({term, axis, span.tile & ~only(axis), words});
    add_work(span, 2 * words);
  }

  double cost_of(const Term& map) const {
    // Beside products, the costly functions have quick instructions.
    if (nest_.instruction && is_float(map->type) && map->op != Op::Cast)
      return std::min(info(map->op).cost, map->op == Op::Div ? 1 : 4);
    if (is_map(map, Op::Dot) && map->operands[1]->type == DType::U64) return 2;
    const bool converts =
        map->op == Op::Cast && is_float(map->type) != is_float(map->operands[0]->type);
    return converts ? 2 : info(map->op).cost;
  }

  const Nest::Fold& open_fold(const Term& closed) {
    if (const auto found = nest_.folds.find(closed->hash); found != nest_.folds.end())
      return found->second;
    const int axis = add_axis(extent_of(closed->index[0]));
    Nest::Fold fold{open(closed, axis), axis};
    describe_axis(nest_.axes[axis], closed, fold.loop);
    fold.addends = addends_of(fold.loop);
    for (const auto& [comparison, inside] : end_masks(fold.loop)) {
      nest_.masks[comparison] = {axis, inside};
      fold.has_masks = true;
    }
    const auto found = nest_.instruction
                           ? contractions(fold.loop, variable(nest_.rows), nest_.instruction->sum)
                           : std::vector<std::vector<Contraction>>(fold.loop.members.size());
    const std::vector<Term> factors = defer_factors(fold.loop, found);
    for (const Term& member : fold.loop.members) {
      const size_t k = fold.members.size();
      if (!found[k].empty()) {
        fold.members.emplace_back();
        for (const Contraction& contraction : found[k]) add_product(fold, contraction);
      } else {
        add_operands(nest_, member->operands[0], axes_of(member->operands[0]) | only(axis));
        const Span body = visit(member->operands[0]) | Span{only(axis), only(axis)};
        const Axes inherited =
            factors[k] ? open_fold(factors[k]->operands[0]).members[factors[k]->id].over : 0;
        fold.members.push_back({{body.tile & ~only(axis), body.spread},
                                only(axis) | inherited,
                                deferred_.contains(mix(closed->hash, k))});
        // A sum takes its last product for nothing.
        const Term& last = member->operands[0];
        add_work(body,
                 member->op == Op::Add && (is_map(last, Op::Mul) || is_map(last, Op::Dot)) ? 0 : 1);
      }
      Span& state = states_[mix(member_key(member), hash(fold.loop.axis))] = fold.members[k].span;
      // Beside a product, the lanes agree on a maximum at every step.
      if (member->op == Op::Max &&
          std::ranges::any_of(found, [](const auto& x) { return !x.empty(); }))
        state.spread &= ~only(axis);
      if (member->operands.size() > 1)
        ensure((visit(member->operands[1]).tile & ~state.tile) == 0,
               "a repair has an axis that its member lacks");
    }
    return nest_.folds.emplace(closed->hash, std::move(fold)).first->second;
  }

  Expr variable(int axis) const { return nest_.variable(axis); }

  void add_product(Nest::Fold& fold, const Contraction& contraction) {
    const Expr& depth = fold.loop.axis;
    const Nest::Product product{
        id_of(contraction.columns),
        add_side(contraction.left, Use::Left, variable(nest_.rows), depth),
        add_side(contraction.right, Use::Right, contraction.columns, depth)};
    const Axes axes =
        (axes_of(contraction.left) | axes_of(contraction.right)) & ~only(id_of(depth));
    add_work({axes, axes}, 0);
    const auto demand = [&](int axis, Role role) {
      nest_.axes[axis].role = std::max(nest_.axes[axis].role, role);
    };
    for_each_axis(axes, [&](int axis) { demand(axis, Role::Single); });
    demand(product.columns, Role::Columns);
    demand(id_of(depth), Role::Depth);
    fold.members.back().span = {axes, axes};
    fold.members.back().products.push_back(product);
    nest_.products.push_back(product);
    fold.has_products = true;
  }

  /// Returns the operand's number.
  int add_side(const Term& term, Use use, const Expr& own, const Expr& depth) {
    const auto [entry, is_new] =
        sides_.try_emplace(hash_of(term->hash, hash(own), hash(depth)), nest_.operands.size());
    if (is_new) {
      const Instruction& instruction = *nest_.instruction;
      Nest::Operand operand{term, use, axes_of(term), 0, id_of(own), id_of(depth)};
      operand.window = operand_window(term, own, depth, instruction);
      operand.is_unpacked = nest_.unpacks && use == Use::Left && !operand.window &&
                            !term->stateful && term->height == 0;
      if (operand.is_unpacked) operand.word = word_of(instruction.operand, term, depth);
      const Term word = operand.word;
      const int around = std::exchange(unpacking_, operand.is_unpacked ? id_of(depth) : -1);
      if (!term->stateful && term->height == 0 && !operand.is_unpacked)
        operand.copied = uncast(term)->type == instruction.operand ? uncast(term) : term;
      const int outer = std::exchange(operand_, operand.copied ? entry->second : -1);
      nest_.operands.push_back(std::move(operand));
      add_work(visit(word ? word : term), word ? 0 : 0.5);
      unpacking_ = around;
      operand_ = outer;
    }
    nest_.operands[entry->second].products++;
    return entry->second;
  }

  /// Rows take the high digits of the lanes, and tiles of one product are neighbouring jobs.
  void arrange_for_products() {
    for (const int axis : nest_.job_order) {
      if (nest_.axes[axis].role == Role::Free) nest_.axes[axis].role = Role::Single;
      if (nest_.axes[axis].role == Role::Columns) nest_.columns = axis;
    }
    std::ranges::stable_sort(nest_.lane_order, {}, [&](int axis) {
      return axis == nest_.rows ? 2 : nest_.axes[axis].role < Role::Rows;
    });
    std::ranges::stable_sort(nest_.job_order, {}, [&](int axis) {
      return axis == nest_.rows ? 2 : axis == nest_.columns;
    });
  }

  void describe_axis(Nest::Axis& axis, const Term& closed, const Loop& loop) const {
    axis.folded = true;
    axis.around = axes_of(closed);
    const std::vector<Expr> digits = digits_of(group(loop.members), loop.axis, max_axes);
    for (size_t i = 1; i < digits.size(); i++)
      axis.divisors.push_back(typical(numel(extents_of(std::span(digits).subspan(i)))));
    // Half, for a triangle and for a buffer that fills up alike. The search measures the real one.
    if (loop.bounded()) axis.length = bounded_length_ > 0 ? bounded_length_ : (axis.length + 1) / 2;
  }

  /// For each member, the inner sum that can be left in parts, if there is one.
  std::vector<Term> defer_factors(const Loop& loop,
                                  const std::vector<std::vector<Contraction>>& products) {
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
        // Weights that are the same in every round may cancel, and should do so before the parts
        // have grown.
        const auto is_weight = [&](const Term& factor) {
          return depends_on(factor, t->operands[0]->index[0]) && !depends_on(factor, loop.axis);
        };
        const Term& own = members[t->id];
        const bool is_weighted = std::ranges::any_of(snell::factors(own->operands[0]), is_weight);
        return is_plain_sum(own) && !reads_state && !is_weighted ? t : nullptr;
      }
      if (!is_map(t, Op::Mul)) return nullptr;
      const Term left = find(t->operands[0]);
      return left ? left : find(t->operands[1]);
    };
    std::vector<Term> factors;
    for (const Term& member : loop.members) {
      const Term& factor = factors.emplace_back(
          is_plain_sum(member) && products[factors.size()].empty() ? find(member->operands[0])
                                                                   : nullptr);
      if (factor) deferred_.insert(mix(factor->operands[0]->hash, factor->id));
    }
    return factors;
  }

  /// Strides are found by trying the index, so that any expression has one.
  void add_access(const Term& term, const Span& span) {
    const Param& param = nest_.params[term->id];
    Nest::Access access{term, span, operand_, static_cast<double>(size_of(nest_.element_of(term))),
                        typical_bytes(param)};
    access.work = work_of(span, term);
    for_each_atom(term->index[0], [&](const AtomPtr& atom) {
      using enum Atom::Kind;
      const bool divides = (atom->kind == Div || atom->kind == Mod) &&
                           !std::has_single_bit(static_cast<uint64_t>(atom->b.max()));
      if (divides) access.divided |= nest_.divisions[atom->hash] = axes_in(atom->a);
      if (atom->kind == Min || atom->kind == Max)
        access.clamped |= axes_in(atom->a) | axes_in(atom->b);
    });
    struct {
      int axis = 0;
      double width = 0, apart = 0;
    } panels;
    for_each_axis(span.tile, [&](int axis) {
      const auto offset = [&](int64_t position) {
        return evaluate(term->index[0], [&](const Atom& atom) -> int64_t {
          if (atom.kind == Atom::Kind::Symbol) return offset_of(atom.a);
          if (atom.kind == Atom::Kind::Axis) return atom.id == axis ? position : 0;
          constexpr int64_t scattered = 64;
          return depends_on(term_of(atom), variable(axis)) ? position * scattered : 0;
        });
      };
      const int64_t far = std::clamp<int64_t>(nest_.axes[axis].length - 1, 1, 63);
      const auto mean =
          static_cast<double>(std::abs(offset(far) - offset(0))) / static_cast<double>(far);
      // A clamp at the edge can make the first step shorter than the others.
      const int64_t step = step_of(term->index[0], variable(axis));
      const int64_t near = step > 1 ? step : offset(1) - offset(0);
      if (term->kind == Kind::Load && access.element_bytes == 4 && step >= 1 &&
          step <= Nest::Access::most_shuffled_step && (step > 1 || has(access.clamped, axis)))
        access.shuffled |= only(axis);
      access.strides.emplace_back(near == 0 ? mean : static_cast<double>(std::abs(near)), axis);
      if (std::ranges::any_of(term->loaded,
                              [&](const Term& x) { return depends_on(x, variable(axis)); }))
        access.looked_up |= only(axis);
      if (near == 1) access.contiguous |= only(axis);
      if (near == 1) access.aligned = std::max(access.aligned, aligned_run(term, variable(axis)));
      int64_t run = 1;
      while (near == 1 && run < far && offset(run) == offset(0) + run) run++;
      if (near == 1 && run < std::min<int64_t>(far, 8) && !has(access.clamped, axis))
        access.broken |= only(axis);
      access.run = std::max(access.run, static_cast<int>(near == 1 && run == far ? 64 : run));
      if (run > 1 && run < far && offset(run) > offset(0) + run * run)
        panels = {axis, static_cast<double>(run), static_cast<double>(offset(run) - offset(0))};
    });
    // Panels take up as much memory as whole rows would.
    for (auto& [stride, axis] : access.strides) {
      if (stride >= panels.width && stride < panels.apart)
        stride *= static_cast<double>(nest_.axes[panels.axis].length) / panels.width;
    }
    std::ranges::sort(access.strides);
    if (term->kind == Kind::Store && term->loaded.empty()) sample_offsets(access);
    nest_.accesses.push_back(std::move(access));
  }

  void sample_offsets(Nest::Access& store) const {
    constexpr int64_t tile = 256, most = 128;
    store.offsets.resize(last_axis(store.span.tile) + 1);
    for_each_axis(store.span.tile, [&](int axis) {
      for (int64_t step = 0; step < std::min(nest_.axes[axis].length, most); step++) {
        store.offsets[axis].push_back(evaluate(store.term->index[0], [&](const Atom& atom) {
          if (atom.kind == Atom::Kind::Symbol) return offset_of(atom.a);
          return nest_.axes[atom.id].length / 2 / tile * tile + (atom.id == axis ? step : 0);
        }));
      }
    });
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
    std::iota(nest_.job_order.begin(), nest_.job_order.end(), 0);
    std::ranges::stable_sort(nest_.lane_order, {}, [&](int axis) { return -contiguity[axis]; });
    // Neighbouring jobs then share the largest operand, while it is in the cache.
    std::ranges::stable_sort(nest_.job_order, {},
                             [&](int axis) { return nest_.axes[axis].ordered ? 1 : -bytes[axis]; });
  }

  Nest& nest_;
  int64_t bounded_length_;
  int operand_ = -1;    ///< The one whose term is being visited.
  int unpacking_ = -1;  ///< The depth, if that is an unpacked operand.
  std::map<Hash, uint32_t> digits_;
  std::map<Nest::Work, double> work_;
  std::map<Hash, Nest::Reuse> reuses_;
  std::map<Hash, int> sides_;
  std::unordered_map<Hash, Span> states_;  ///< By member and axis.
  std::unordered_set<Hash> deferred_;      ///< By fold and member.
};

}  // namespace

Axes axes_of(const Term& term) {
  Axes axes = 0;
  for (const Expr& axis : term->axes) axes |= only(id_of(axis));
  return axes;
}

Nest::Nest(const Form& form, size_t stage)
    : params(form.params),
      first_temporary(form.first_temporary),
      is_last_stage(stage + 1 == form.stages.size()),
      root(renumber(form.stages[stage])),
      rows(stage < form.matrix_rows.size() ? form.matrix_rows[stage] : -1) {
  if (rows >= 0) instruction = form.instruction;
  hides_last_bits = instruction && !any_part(root, [&](const Term& t) {
                      const DType stored = t->kind == Kind::Store ? params[t->id].type : DType::F16;
                      return !is_float(stored) || size_of(stored) != 2 ||
                             (is_map(t, Op::Equal) && is_float(t->operands[0]->type));
                    });
  rounds_operands = !has_property(form, FormProperty::SplitOperands);
  unpacks = has_property(form, FormProperty::Unpacked);
  condition = common_flag(root, first_temporary);
  const Analysis analysis(*this, form.bounded_length);
  describe_operands(*this);
}

}  // namespace snell
