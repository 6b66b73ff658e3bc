// Store or recompute: which tensors are inlined into the regions that use them.
#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <utility>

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

/// How often the load reads each element, if it slides a window over the tensor. Otherwise 1.
double overlap_of(const Term& load, const Param& tensor) {
  const bool slides = std::ranges::any_of(
      load->index, [](const Expr& place) { return index_term(place)->axes.size() > 1; });
  return slides ? std::max(volume(load) / (typical_elements(tensor) + 1), 1.0) : 1;
}

class Fuser {
 public:
  Fuser(Regions& regions, const CostModel& cost)
      : regions_(regions), cost_(cost), users_(regions.tensors.size()) {
    for (const auto& [id, region] : regions.list) link(id, region, true);
  }

  /// The moves that need no estimate.
  void begin() {
    const auto count = static_cast<int>(regions_.tensors.size());
    for (int t = 0; t < count; t++) {
      if (movable(t) && is_cheap_to_recompute(t)) inline_everywhere(t);
    }
    // A tensor that narrows its operand waits for the second round, when that may be gone.
    for (int round = 0; round < 2; round++) {
      for (int t = count; t-- > 0;) {
        drop_if_unused(t);
        if (movable(t) && is_used_once(t) && !narrows_its_operand(t)) inline_everywhere(t);
      }
    }
    too_large_ = oversized();
  }

  void finish() {
    for (const int t : too_large_ | std::views::reverse) inline_unless_ruinous(t);
    descend();
    for (const int t : regions_.inlined | std::views::reverse) inline_if_possible(t);
  }

  /// Runs `finish` as far as the costs are known, and then undoes it.
  void rehearse(Rehearsal kind) {
    guesses_ = kind == Rehearsal::Guessing;
    const auto before = std::pair(regions_.list, users_);
    finish();
    std::tie(regions_.list, users_) = before;
    undecided_.clear();
  }

 private:
  using Undo = std::vector<std::pair<int, Region>>;

  /// The kinds of move, in the order in which they are tried. A tensor that has taken in a
  /// reduction is costly to recompute, so moves that repeat no reduction come first.
  enum Turn : uint8_t { IntoEpilogue, Elementwise, Reduction, Chain };
  Turn turn_of(int t) {
    return has_only_an_epilogue(t)                       ? IntoEpilogue
           : summary(regions_.list.at(2 * t)).folds == 0 ? Elementwise
                                                         : Reduction;
  }

  /// Makes moves that lower the estimate, until there is none. A move inlines one tensor, or a
  /// chain of them that gains only as a whole. The tensors around it then get another turn.
  void descend() {
    std::set<std::pair<Turn, int>> turns;  // Later tensors come first, so they are negated.
    const auto consider = [&](int t) {
      if (movable(t) && !regions_.tensors[t].constant) turns.emplace(turn_of(t), -t);
    };
    for (const auto& [id, region] : regions_.list) consider(id / 2);
    Turn reached = IntoEpilogue;
    while (!turns.empty()) {
      const auto [turn, negated] = turns.extract(turns.begin()).value();
      // A rehearsal would only try later kinds of move on regions that are still to change.
      if (turn > reached && !undecided_.empty()) return;
      reached = undecided_.empty() ? turn : reached;
      const int t = -negated;
      drop_if_unused(t);
      if (!movable(t)) continue;
      if (turn < turn_of(t)) {
        consider(t);
        continue;
      }
      const std::vector<int> move = turn == Chain      ? gaining_chain(t)
                                    : gain_of({t}) > 0 ? std::vector{t}
                                                       : std::vector<int>();
      if (move.empty() && turn != Chain) turns.emplace(Chain, negated);
      Undo changed;
      for (const int each : move) inline_everywhere(each, &changed);
      for (const auto& [id, old] : changed) std::ranges::for_each(old.tensors, consider);
    }
  }

  bool movable(int t) const {
    return !regions_.pinned[t] && !regions_.kept.contains(t) && regions_.list.contains(2 * t);
  }

  const Summary& summary(const Region& region) {
    const auto [entry, is_new] = summaries_.try_emplace(region.kernel->hash);
    if (is_new) entry->second = summarise(*region.kernel);
    return entry->second;
  }

  /// The results of reductions, and what is made of them, that are many times larger than all the
  /// inputs that they come from. Storing them would make a program's memory grow with the square of
  /// its inputs. A product with weights that are state is exempt: it grows only linearly with them.
  std::set<int> oversized() {
    constexpr double most_growth = 4;
    std::set<int> found;
    std::vector<double> origins;
    std::vector<bool> is_weight = regions_.is_state;
    for (int t = 0; t < std::ssize(regions_.tensors); t++) {
      const double elements = typical_elements(regions_.tensors[t]);
      double origin = elements;
      bool is_reduced = false;
      if (const auto region = regions_.list.find(2 * t); region != regions_.list.end()) {
        const std::vector<int> reads = region->second.reads();
        is_reduced = summary(region->second).folds > 0 ||
                     std::ranges::any_of(reads, [&](int x) { return found.contains(x); });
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
      // that size counts.
      double result = 0;
      for (const int id : users_[t]) {
        const Region& user = regions_.list.at(id);
        const double size = typical_elements(regions_.tensors[user.tensors[0]]);
        if (summary(user).folds > 0 && size < elements) result = std::max(result, size);
      }
      if (is_reduced && elements > most_growth * (origin + result + 1) &&
          !regions_.tensors[t].constant)
        found.insert(t);
    }
    return found;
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
    if (own.arithmetic == 0 && is_clamped_under_a_window(t)) return false;
    return (own.arithmetic == 0 && params.size() <= 2 && !narrows) ||
           (cheap && expands && (!own.has_floats || (own.only_moves_floats && params.size() == 2)));
  }

  /// Whether the tensor is a view with a clamped index, such as an image with reflected borders,
  /// and is read through overlapping windows. Inlined, each tap would work out that index again.
  bool is_clamped_under_a_window(int t) {
    bool clamps = false;
    for (const Term& load : parts_of(regions_.list.at(2 * t).store(), Kind::Load)) {
      for (const Expr& place : load->index) {
        for_each_atom(place, [&](const AtomPtr& atom) { clamps |= atom->kind == Atom::Kind::Min; });
      }
    }
    return clamps && std::ranges::any_of(users_[t], [&](int id) {
             return std::ranges::any_of(loads_of(regions_.list.at(id), t), [&](const Term& load) {
               return overlap_of(load, regions_.tensors[t]) > 1;
             });
           });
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

  /// If so, it may be better to store this tensor than the one that it is made from.
  bool narrows_its_operand(int t) {
    return std::ranges::any_of(regions_.list.at(2 * t).reads(), [&](int x) {
      return movable(x) &&
             typical_elements(regions_.tensors[x]) == typical_elements(regions_.tensors[t]) &&
             size_of(regions_.tensors[x].type) > size_of(regions_.tensors[t].type);
    });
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
               const double overlap = overlap_of(load, regions_.tensors[t]);
               repeats = std::max({repeats, overlap, overlap * unused / widest_tile});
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

  /// A kernel with a reduction cannot run in place. So none is inlined into a state's update, or
  /// into a kernel that broadcasts it over a large intermediate which the reduction does not read.
  bool ends_running_in_place(int t) {
    const Region& own = regions_.list.at(2 * t);
    return summary(own).folds > 0 && std::ranges::any_of(users_[t], [&](int id) {
             const Region& user = regions_.list.at(id);
             const Param& result = regions_.tensors[user.tensors[0]];
             return std::ranges::any_of(user.reads(), [&](int x) {
               const bool is_large_intermediate =
                   movable(x) && own.param_of(x) == 0 && regions_.tensors[x].type == result.type &&
                   typical_bytes(result) >= least_bytes_in_place &&
                   typical_elements(regions_.tensors[t]) < typical_elements(result);
               return (x == regions_.replaced[user.tensors[0]] || is_large_intermediate) &&
                      reads_own_element(user, user.store(), user.param_of(x));
             });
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
    const auto is_undecided = [&](int id) { return undecided_.contains(id); };
    if (is_undecided(2 * t) || std::ranges::any_of(users_[t], is_undecided)) return std::nullopt;
    if (users_[t].size() > max_users || is_repeated_too_often(t) || may_exceed_its_maximum(t) ||
        ends_running_in_place(t) || !inline_everywhere(t, &undo))
      return std::nullopt;
    Costs costs;
    std::vector<const Region*> grown;
    for (const auto& [id, old] : std::span(undo).subspan(mark)) {
      costs.before += cost_(*old.kernel);
      if (id != 2 * t) grown.push_back(&regions_.list.at(id));
    }
    std::ranges::stable_sort(grown, {}, [&](const Region* user) { return summary(*user).terms; });
    for (const Region* user : grown) {
      if (!(costs.after >= enough(costs.before))) costs.after += cost_(*user->kernel);
    }
    if (std::isnan(costs.before + costs.after)) {
      for (const auto& [id, old] : std::span(undo).subspan(mark)) {
        if (!guesses_ || id == 2 * t) undecided_.insert(id);
      }
      restore(undo, mark);
      return std::nullopt;
    }
    if (debug_level() >= 3) {
      fmt::print(stderr, "inlining %{} {} into {}: {:.1f} us against {:.1f}\n", t,
                 to_string(regions_.tensors[t].shape), undo.size() - mark - 1, 1e6 * costs.after,
                 1e6 * costs.before);
    }
    return costs;
  }

  /// The estimated seconds that inlining these tensors in turn would save.
  double gain_of(const std::vector<int>& move) {
    Undo undo;
    double gain = 0;
    for (const int t : move) {
      const std::optional<Costs> costs = try_inlining(
          t, undo, [&](double before) { return t == move.back() ? before + gain : INFINITY; });
      gain += costs ? costs->before - costs->after : -INFINITY;
    }
    restore(undo, 0);
    return gain;
  }

  /// `first` and some of the tensors that it is computed from or with, if inlining them all would
  /// gain.
  std::vector<int> gaining_chain(int first) {
    const std::set<int> undecided = undecided_;
    Undo undo;
    std::set<int> frontier = {first};
    std::vector<int> chosen;
    double loss = 0, at_stake = 0;
    for (int tries = 0; tries < lookahead && !frontier.empty() && loss >= 0; tries++) {
      const int t = frontier.extract(std::prev(frontier.end())).value();
      if (!movable(t) || regions_.tensors[t].constant) continue;
      const size_t mark = undo.size();
      std::vector<int> others = regions_.list.at(2 * t).tensors;
      // Reductions that meet in one epilogue may share their loads.
      for (const int id : has_only_an_epilogue(t) ? users_[t] : std::set<int>()) {
        std::ranges::copy_if(regions_.list.at(id).reads(), std::back_inserter(others),
                             [&](int x) { return movable(x) && has_only_an_epilogue(x); });
      }
      const auto hopeless = [&](double before) {
        return before - loss + 4 * std::max(at_stake, before - loss);
      };
      const std::optional<Costs> costs = try_inlining(t, undo, hopeless);
      if (!costs) continue;
      const bool goes_on = costs->after < hopeless(costs->before);
      at_stake = std::max(at_stake, costs->before - loss);
      if (!goes_on) {
        restore(undo, mark);
        continue;
      }
      chosen.push_back(t);
      loss += costs->after - costs->before;
      for (const int x : others) {
        if (movable(x) && !regions_.tensors[x].constant) frontier.insert(x);
      }
    }
    restore(undo, 0);
    // Few chains gain, so a rehearsal goes on as if this one did not.
    undecided_ = undecided;
    if (loss >= 0) return {};
    // One tensor's gain may hide another's loss.
    for (const int t : std::vector(chosen.begin(), chosen.end() - 1)) {
      std::vector<int> others = chosen;
      std::erase(others, t);
      if (const double gain = gain_of(others); gain > -loss)
        std::tie(loss, chosen) = std::pair(-gain, others);
    }
    return chosen;
  }

  /// Memory comes before speed, if the price is only that the tensor is computed again by each of a
  /// few readers. A longer estimate means that the kernels have lost their shape.
  void inline_unless_ruinous(int t) {
    constexpr double most_slowdown = 3;
    if (!movable(t)) return;
    Undo undo;
    const auto costs = try_inlining(t, undo, [](double before) { return most_slowdown * before; });
    if (costs && costs->after >= most_slowdown * costs->before) restore(undo, 0);
  }

  void inline_if_possible(int t) {
    Undo undo;
    if (!movable(t) || may_exceed_its_maximum(t) || !inline_everywhere(t, &undo)) return;
    const auto cannot_run = [&](const auto& change) {
      return change.first != 2 * t && std::isinf(cost_(*regions_.list.at(change.first).kernel));
    };
    if (std::ranges::any_of(undo, cannot_run)) restore(undo, 0);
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
  std::set<int> undecided_;  ///< In a rehearsal: the regions that wait for a cost.
  bool guesses_ = false;
  std::set<int> too_large_;
  std::vector<std::set<int>> users_;  ///< By tensor: the regions that read it.
  std::unordered_map<Hash, Summary> summaries_;
  std::unordered_map<Hash, Region> composed_;
};

}  // namespace

void fuse(Regions& regions, const CostModel& cost) {
  Fuser fuser(regions, cost);
  fuser.begin();
  fuser.finish();
}

void rehearse_fusion(Regions regions, const CostModel& cost,
                     const std::function<Rehearsal()>& next) {
  Fuser fuser(regions, cost);
  fuser.begin();
  for (Rehearsal kind = Rehearsal::Sure; kind != Rehearsal::None; kind = next())
    fuser.rehearse(kind);
}

}  // namespace snell
