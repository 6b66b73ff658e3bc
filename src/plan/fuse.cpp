// Store or recompute: which tensors are inlined into the regions that use them.
#include <algorithm>
#include <climits>
#include <cmath>
#include <ranges>
#include <set>

#include "algebra/scans.hpp"
#include "plan/region.hpp"

namespace snell {
namespace {

constexpr int max_terms = 400;
constexpr int max_folds = 12;
constexpr size_t max_params = 32;
constexpr size_t max_users = 8;
constexpr int lookahead = 8;

struct Summary {
  int terms = 0;
  int folds = 0;       ///< Scans count too.
  int arithmetic = 0;  ///< The total cost of its operations, without casts of loads.
  int costliest = 0;   ///< The cost of its most expensive operation.
  bool has_floats = false;
  bool only_moves_floats = true;
  double volume = 0;       ///< How many values its largest fold body or store has.
  std::vector<int> loads;  ///< By parameter: how many different indices it is loaded at.
};

Summary summarise(const Kernel& kernel) {
  Summary summary{.loads = std::vector<int>(kernel.params.size())};
  walk(kernel.root, [&](const Term& t) {
    int atoms = 0;
    for (const Expr& e : t->index) for_each_atom(e, [&](const AtomPtr&) { atoms++; });
    summary.terms += 1 + atoms / 8;
    summary.folds += t->kind == Kind::Fold || t->kind == Kind::Scan;
    summary.has_floats |= is_float(t->type);
    if (t->kind == Kind::Load) summary.loads[t->id]++;
    if (t->kind == Kind::Member || t->kind == Kind::Store)
      summary.volume = std::max(summary.volume, volume(t));
    if (t->kind != Kind::Map || (t->op == Op::Cast && t->operands[0]->kind != Kind::Map))
      return true;
    summary.arithmetic += info(t->op).cost;
    summary.costliest = std::max(summary.costliest, info(t->op).cost);
    summary.only_moves_floats &= t->op == Op::Select || !is_float(t->operands[0]->type);
    return true;
  });
  return summary;
}

/// The consumer's terms, with the producer's value in place of every load of `param`. Null if
/// no kernel could run the scans that they would have.
Term inlined(const Region& consumer, int param, const Region& producer,
             const std::vector<int>& numbers) {
  const Term value = renumber_params(producer.store()->operands[0], numbers);
  bool possible = true;
  const Term root = rewrite(consumer.kernel->root, [&](const Term& t, Rewriter& self) {
    // A half is loaded and then cast to f32. The producer computes in f32, so replace the cast too.
    const Term& read =
        is_map(t, Op::Cast) && t->operands[0]->type != value->type ? t->operands[0] : t;
    if (read->kind != Kind::Load || read->id != param) return self.descend(t);
    const Term moved =
        substitute_in_scans(value, renaming(producer.store(), self.descend(read)->index));
    possible &= moved != nullptr;
    return moved ? cast(t->type, moved) : t;
  });
  return possible && can_run_scans(root) ? root : nullptr;
}

/// The region's distinct loads of tensor `t`.
std::vector<Term> loads_of(const Region& region, int t) {
  std::vector<Term> loads = parts_of(region.store(), Kind::Load);
  std::erase_if(loads, [&](const Term& load) { return load->id != region.param_of(t); });
  return loads;
}

class Fuser {
 public:
  Fuser(Regions& regions, const CostModel& cost, int first, int end)
      : regions_(regions), cost_(cost), first_(first), end_(end), users_(regions.tensors.size()) {
    for (const auto& [id, region] : regions.list) link(id, region, true);
  }

  void run() {
    const auto count = static_cast<int>(regions_.tensors.size());
    for (int t = 0; t < count; t++) {
      if (movable(t) && is_cheap_to_recompute(t)) inline_everywhere(t);
    }
    for (int t = count; t-- > 0;) {
      drop_if_unused(t);
      if (movable(t) && is_used_once(t)) inline_everywhere(t);
    }
    set_penalties();
    // Fuse a reduction with its epilogue before the epilogue is copied into consumers. This adds no
    // work, so it is refused only if the estimate is clearly worse.
    for (int t = 0; t < count; t++) {
      if (movable(t) && !regions_.tensors[t].constant && has_only_an_epilogue(t))
        inline_if_faster(t, 1, 1.25);
    }
    // Next, inline the elementwise tensors for which that is a clear gain. If a reduction were
    // first inlined into one of them for a small gain, it would become too expensive to recompute.
    for (int t = count; t-- > 0;) {
      if (movable(t) && !regions_.tensors[t].constant &&
          summary(regions_.list.at(2 * t)).folds == 0)
        inline_if_faster(t, 1, 0.9);
    }
    // The second pass retries what the first refused: once a reduction and its consumer have both
    // inlined their operands, they may have work in common. A near tie also waits until then.
    for (const int most : {lookahead, 1}) {
      for (int t = count; t-- > 0;) {
        drop_if_unused(t);
        if (movable(t) && !regions_.tensors[t].constant)
          inline_if_faster(t, most, most > 1 ? 0.99 : 1);
      }
      for (const int t : regions_.inlined | std::views::reverse) inline_if_possible(t);
    }
  }

 private:
  using Undo = std::vector<std::pair<int, Region>>;

  bool movable(int t) const {
    return !regions_.pinned[t] && !regions_.kept.contains(t) && regions_.list.contains(2 * t);
  }

  const Summary& summary(const Region& region) {
    const auto [entry, is_new] = summaries_.try_emplace(region.kernel->hash);
    if (is_new) entry->second = summarise(*region.kernel);
    return entry->second;
  }

  /// Sets the factor by which each tensor's time is multiplied if it is stored. The factor rises as
  /// the tensor outgrows the inputs that it comes from, so that a program's memory does not grow
  /// with the square of its inputs. A product with weights that are state is exempt: it grows only
  /// linearly with them.
  void set_penalties() {
    constexpr double most_penalty = 8;
    std::vector<double> origins;
    std::vector<bool> is_weight = regions_.is_state;
    for (int t = 0; t < std::ssize(regions_.tensors); t++) {
      const double elements = typical_elements(regions_.tensors[t]);
      double origin = elements;
      if (const auto region = regions_.list.find(2 * t); region != regions_.list.end()) {
        const std::vector<int> reads = region->second.reads();
        const auto weights = std::ranges::count_if(reads, [&](int x) { return is_weight[x]; });
        is_weight[t] = weights > 0 && weights == std::ssize(reads) && !regions_.pinned[t];
        if (weights == 0 || !region->second.kernel->operands) origin = 1;
        // An input that is read through overlapping windows counts as often as they overlap.
        for (const int x : reads) {
          double overlap = 1;
          for (const Term& load : loads_of(region->second, x))
            overlap = std::max(overlap, volume(load) / (typical_elements(regions_.tensors[x]) + 1));
          origin += overlap * origins[x];
        }
      }
      origins.push_back(std::min(origin, elements));
      // The result of a reduction over this tensor is stored in any case, so only growth beyond
      // that size is penalised.
      double result = 0;
      for (const int id : users_[t]) {
        const Region& user = regions_.list.at(id);
        const double size = typical_elements(regions_.tensors[user.tensors[0]]);
        if (summary(user).folds > 0 && size < elements) result = std::max(result, size);
      }
      penalties_.push_back(std::clamp(elements / (origin + result + 1) - 1, 1.0, most_penalty));
    }
  }

  /// Whether the tensor is cheap enough to recompute in every consumer: a view, padding, a mask, or
  /// a constant that is smaller in its original form, such as quantised weights.
  bool is_cheap_to_recompute(int t) {
    const Region& region = regions_.list.at(2 * t);
    const Summary& own = summary(region);
    if (own.folds > 0 || own.terms > max_terms / 4) return false;
    const std::vector<Param>& params = region.kernel->params;
    double read = 0;
    for (size_t i = 1; i < params.size(); i++) read += typical_bytes(params[i]);
    const bool expands = read <= typical_bytes(params[0]);
    const bool cheap = own.arithmetic <= 16;
    const bool narrows = params.size() == 2 && size_of(params[1].type) > size_of(params[0].type);
    const bool unpacks = params.size() > 1 && own.costliest == 1;
    if (params[0].constant) return cheap || (expands && (unpacks || own.volume > 1 << 22));
    return (own.arithmetic == 0 && params.size() <= 2 && !narrows) ||
           (cheap && expands && (!own.has_floats || (own.only_moves_floats && params.size() == 2)));
  }

  /// Whether inlining computes no element twice.
  bool is_used_once(int t) {
    if (users_[t].size() != 1) return false;
    const Region& region = regions_.list.at(2 * t);
    const Region& user = regions_.list.at(*users_[t].begin());
    if (regions_.tensors[t].constant && !user.kernel->params[0].constant) return false;
    return summary(region).folds == 0 && summary(user).loads[user.param_of(t)] == 1 &&
           summary(user).volume <= summary(region).volume;
  }

  /// Whether the tensor's only consumer is an epilogue: it turns each element into one element.
  bool has_only_an_epilogue(int t) {
    if (users_[t].size() != 1) return false;
    const Region& user = regions_.list.at(*users_[t].begin());
    const std::vector<Term> loads = loads_of(user, t);
    return volume(user.store()) == volume(regions_.list.at(2 * t).store()) && loads.size() == 1 &&
           loads[0]->axes == user.store()->axes;
  }

  /// Whether a consumer would recompute this reduction so often that inlining can be refused
  /// without asking the cost model.
  bool is_repeated_too_often(int t) {
    constexpr double widest_tile = 64;
    const Summary& own = summary(regions_.list.at(2 * t));
    return own.folds > 0 && std::ranges::any_of(users_[t], [&](int id) {
             const Region& user = regions_.list.at(id);
             double repeats = 1;
             for (const Term& load : loads_of(user, t)) {
               // Only loads inside a fold count. Elsewhere a job can compute the value once,
               // outside its loop.
               if (load->axes.empty() || id_of(load->axes[0]) >= 0) continue;
               double unused = 1;
               for (const Expr& axis : user.store()->axes)
                 unused *=
                     depends_on(load, axis) ? 1 : static_cast<double>(typical(extent_of(axis)));
               repeats = std::max(repeats, unused / widest_tile);
             }
             return repeats * own.volume > 3 * (own.volume + summary(user).volume);
           });
  }

  /// Whether inlining would compute a sum twice, for its maximum and for a stored exp(sum -
  /// maximum). The two copies may differ in their last bits, so the sum could exceed its own
  /// maximum.
  bool may_exceed_its_maximum(int t) {
    if (!regions_.maximised[t] || summary(regions_.list.at(2 * t)).folds == 0) return false;
    int loads = 0;
    bool exponential = false;
    for (const int id : users_[t]) {
      const Region& user = regions_.list.at(id);
      const auto is_own = [&](const Term& x) {
        return x->kind == Kind::Load && x->id == user.param_of(t);
      };
      loads += summary(user).loads[user.param_of(t)];
      walk(user.store(), [&](const Term& term) {
        if (!is_map(term, Op::Exp2)) return term->kind != Kind::Fold;
        walk(term, [&](const Term& x) {
          exponential |= is_own(x) && volume(x) == volume(regions_.list.at(2 * t).store());
          return x->kind != Kind::Fold;
        });
        return false;
      });
    }
    return exponential && loads > 1;
  }

  /// Don't inline a reduction into a state update: the update could no longer run in place.
  bool feeds_an_update(int t) {
    return summary(regions_.list.at(2 * t)).folds > 0 &&
           std::ranges::any_of(users_[t], [&](int id) {
             const Region& user = regions_.list.at(id);
             const int state = user.param_of(regions_.replaced[user.tensors[0]]);
             return state != 0 && reads_own_element(user, user.store(), state);
           });
  }

  struct Costs {
    double before = 0, after = 0;
  };

  /// Inlines tensor `t`, unless that is ruled out. Returns the estimated seconds of the regions
  /// that changed, before and after. Estimates are slow, so `after` stops growing once it reaches
  /// `enough(before)`.
  std::optional<Costs> try_inlining(int t, Undo& undo,
                                    const std::function<double(double)>& enough) {
    const size_t mark = undo.size();
    if (users_[t].size() > max_users || (penalties_[t] == 1 && is_repeated_too_often(t)) ||
        may_exceed_its_maximum(t) || feeds_an_update(t) || !inline_everywhere(t, &undo))
      return std::nullopt;
    Costs costs;
    std::vector<const Region*> grown;
    for (const auto& [id, old] : std::span(undo).subspan(mark)) {
      costs.before += cost_(*old.kernel) * (id == 2 * t ? penalties_[t] : 1);
      if (id != 2 * t) grown.push_back(&regions_.list.at(id));
    }
    std::ranges::stable_sort(grown, {}, [&](const Region* user) { return summary(*user).terms; });
    for (const Region* user : grown) {
      if (costs.after < enough(costs.before)) costs.after += cost_(*user->kernel);
    }
    if (debug_level() >= 3) {
      fmt::print(stderr, "inlining %{} {} into {}: {:.1f} us against {:.1f}\n", t,
                 to_string(regions_.tensors[t].shape), undo.size() - mark - 1, 1e6 * costs.after,
                 1e6 * costs.before);
    }
    return costs;
  }

  /// Inlines `first` if the estimate falls below `slack` times the old one. That may happen only
  /// once its operands are inlined too, so up to `most` tensors are tried together.
  void inline_if_faster(int first, int most, double slack) {
    if (first < first_ || first >= end_) return;
    Undo undo;
    std::set<int> frontier = {first};
    std::vector<int> chosen;
    double change = 0;
    double at_stake = 0;
    for (int tries = 0; tries < most && !frontier.empty(); tries++) {
      const int t = frontier.extract(std::prev(frontier.end())).value();
      const size_t mark = undo.size();
      const Region producer = regions_.list.at(2 * t);
      const std::optional<Costs> costs = try_inlining(t, undo, [&](double before) {
        const double hopeless = before - change + 4 * std::max(at_stake, before - change);
        return tries + 1 < most ? hopeless : slack * before - change;
      });
      if (!costs) continue;
      const auto [before, after] = *costs;
      at_stake = std::max(at_stake, before - change);
      if (!(change + after - before < 4 * at_stake)) {
        restore(undo, mark);
        continue;
      }
      chosen.push_back(t);
      if (change + after < slack * before) {
        if (chosen.size() == 1) return;
        restore(undo, 0);
        inline_best_subset(chosen, change + after - before);
        if (movable(first)) inline_if_faster(first, most, slack);
        return;
      }
      change += after - before;
      for (const int needed : producer.tensors) {
        if (movable(needed) && !regions_.tensors[needed].constant) frontier.insert(needed);
      }
    }
    restore(undo, 0);
  }

  void inline_if_possible(int t) {
    Undo undo;
    if (!movable(t) || may_exceed_its_maximum(t) || !inline_everywhere(t, &undo)) return;
    const auto cannot_run = [&](const auto& change) {
      return change.first != 2 * t && std::isinf(cost_(*regions_.list.at(change.first).kernel));
    };
    if (std::ranges::any_of(undo, cannot_run)) restore(undo, 0);
  }

  /// Inlining all of `chosen` changes the estimate by `change`. One tensor's gain may hide
  /// another's loss, so this leaves out each tensor without which the estimate is better.
  void inline_best_subset(std::vector<int> chosen, double change) {
    Undo undo;
    for (const int left_out : std::vector(chosen.begin(), chosen.end() - 1)) {
      double without = 0;
      for (const int t : chosen) {
        const std::optional<Costs> costs =
            t == left_out ? Costs() : try_inlining(t, undo, [](double) { return INFINITY; });
        without += costs ? costs->after - costs->before : INFINITY;
      }
      restore(undo, 0);
      if (!(without < change)) continue;
      change = without;
      std::erase(chosen, left_out);
    }
    for (const int t : chosen) inline_everywhere(t);
  }

  /// Changes nothing, and returns false, if a region would grow past the limits.
  bool inline_everywhere(int t, Undo* undo = nullptr) {
    Undo changes = {{2 * t, {}}};
    for (const int user : users_[t]) {
      const Region& old = regions_.list.at(user);
      if (summary(old).loads[old.param_of(t)] * summary(regions_.list.at(2 * t)).terms >
          4 * max_terms)
        return false;
      // Two copies of a scan could differ in their last bits.
      if (regions_.list.at(2 * t).store()->has_scans &&
          (users_[t].size() > 1 || summary(old).loads[old.param_of(t)] > 1))
        return false;
      const Region& grown = changes.emplace_back(user, compose(old, t)).second;
      if (!grown.kernel) return false;
      const Summary& size = summary(grown);
      if (size.terms > max_terms || size.folds > max_folds || grown.tensors.size() > max_params)
        return false;
    }
    for (auto& [id, region] : changes) {
      if (undo) undo->emplace_back(id, regions_.list.at(id));
      set(id, std::move(region));
    }
    return true;
  }

  /// The consumer with tensor `t` inlined, or no kernel if it cannot be. Memoised by the kernels'
  /// structure, so that a model's repeated layers are composed only once.
  Region compose(const Region& consumer, int t) {
    const Region& producer = regions_.list.at(2 * t);
    const int param = consumer.param_of(t);
    Region all = consumer;
    std::vector<int> numbers;
    Hash key = hash_of(consumer.kernel->hash, param, producer.kernel->hash);
    for (const int tensor : producer.tensors) {
      if (all.param_of(tensor) == 0) all.tensors.push_back(tensor);
      key = mix(key, numbers.emplace_back(all.param_of(tensor)));
    }
    Region& composed = composed_[key];
    if (!composed.kernel) {
      const Term root = inlined(consumer, param, producer, numbers);
      if (!root) return {};
      composed = make_region(root, regions_.tensors, all.tensors,
                             stricter(consumer.kernel->operands, producer.kernel->operands));
    }
    return composed.on(all.tensors);
  }

  void drop_if_unused(int t) {
    if (!regions_.pinned[t] && regions_.list.contains(2 * t) && users_[t].empty()) set(2 * t, {});
  }

  void link(int id, const Region& region, bool linked) {
    for (size_t i = 1; i < region.tensors.size(); i++) {
      if (linked) users_[region.tensors[i]].insert(id);
      if (!linked) users_[region.tensors[i]].erase(id);
    }
  }

  /// Replaces region `id`, or removes it if `region` has no kernel.
  void set(int id, Region region) {
    link(id, regions_.list[id], false);
    link(id, region, true);
    if (region.kernel) {
      regions_.list[id] = std::move(region);
    } else {
      regions_.list.erase(id);
    }
  }

  void restore(Undo& undo, size_t mark) {
    for (; undo.size() > mark; undo.pop_back())
      set(undo.back().first, std::move(undo.back().second));
  }

  Regions& regions_;
  const CostModel& cost_;
  int first_, end_;                   ///< The tensors at which a trial may start.
  std::vector<std::set<int>> users_;  ///< By tensor: the regions that read it.
  std::vector<double> penalties_;     ///< By tensor: see `set_penalties`.
  std::unordered_map<Hash, Summary> summaries_;
  std::unordered_map<Hash, Region> composed_;
};

}  // namespace

void fuse(Regions& regions, const CostModel& cost) { fuse_part(regions, cost, 0, INT_MAX); }

void fuse_part(Regions& regions, const CostModel& cost, int first, int end) {
  Fuser(regions, cost, first, end).run();
}

}  // namespace snell
