// Multi-output fusion. Two regions become one kernel that stores the results of both, if they read
// the same data or if one reads the other's result.
#include <algorithm>
#include <cmath>
#include <set>

#include "plan/region.hpp"

namespace snell {
namespace {

/// Whether, over a kernel's free axes, the load reads each element once.
bool reads_each_once(const Term& load, const Shape& shape) {
  if (!load->loaded.empty() || (!load->axes.empty() && id_of(load->axes[0]) < 0)) return false;
  Expr rest = flatten(load->index, shape);
  Expr stride = 1;
  for (std::vector<Expr> axes = load->axes; !axes.empty();) {
    const auto next = std::ranges::find_if(
        axes, [&](const Expr& axis) { return !mentions(rest - stride * axis, axis); });
    if (next == axes.end()) return false;
    rest = rest - stride * *next;
    stride = stride * extent_of(*next);
    axes.erase(next);
  }
  return rest == 0 && stride == numel(shape);
}

/// Maps each axis of `guest` to an axis of `host` with the same extent, choosing the mapping under
/// which the two share the most loads.
std::optional<Renaming> sharing_loads(const Term& guest, const Term& host) {
  constexpr size_t most_axes = 5;
  if (guest->axes.size() > host->axes.size() || host->axes.size() > most_axes) return std::nullopt;
  std::set<Hash> loads;
  for (const Term& load : parts_of(host, Kind::Load)) loads.insert(load->hash);
  std::optional<Renaming> best;
  double most = 0;
  std::vector<Expr> order = host->axes;
  do {
    if (!std::ranges::equal(guest->axes, std::span(order).first(guest->axes.size()), {}, extent_of,
                            extent_of))
      continue;
    Renaming renamed;
    for (const Expr& axis : guest->axes) renamed.emplace(id_of(axis), order[renamed.size()]);
    double shared = 0;
    for (const Term& load : parts_of(substitute(guest, renamed), Kind::Load))
      shared += loads.contains(load->hash) ? volume(load) : 0;
    if (shared > most) std::tie(most, best) = std::pair(shared, renamed);
  } while (std::ranges::next_permutation(order, {}, id_of).found);
  return best;
}

/// The stores of `host` and then those of `guest`, all on the axes of `host`; null if they cannot
/// be combined. Both must use the same parameter numbers, and the first store of each must have all
/// of that kernel's axes. `shape` is that of the guest's first result.
Term on_common_axes(const Term& guest, const Term& host, const Shape& shape) {
  constexpr int most_terms = 400;
  const Term& first = guest->operands[0];
  std::optional<Renaming> axes;
  for (const Term& load : parts_of(host, Kind::Load)) {
    if (load->id == first->id && reads_each_once(load, shape)) axes = renaming(first, load->index);
  }
  if (!axes) axes = sharing_loads(guest, host);
  if (!axes) return nullptr;
  const Term moved = substitute(guest, *axes);
  // If an axis that only the host uses were empty, no job would run, not even for the guest's
  // stores.
  bool possible = std::ranges::all_of(host->axes, [&](const Expr& axis) {
    return depends_on(moved, axis) || extent_of(axis).min() > 0;
  });
  int terms = 0;
  const Term reading = rewrite(host, [&](const Term& t, Rewriter& self) {
    terms++;
    const auto made = std::ranges::find(moved->operands, t->id, &TermNode::id);
    if (t->kind != Kind::Load || made == moved->operands.end()) return self.descend(t);
    // The host may read only the element that this job stores: other jobs compute the others.
    possible &= std::equal(t->index.begin(), t->index.end(), (*made)->index.begin());
    return cast(t->type, (*made)->operands[0]);
  });
  walk(moved, [&](const Term&) { return ++terms <= most_terms; });
  std::vector<Term> stores = reading->operands;
  stores.insert(stores.end(), moved->operands.begin(), moved->operands.end());
  return possible && terms <= most_terms ? group(stores) : nullptr;
}

class Joiner {
 public:
  Joiner(Regions& regions, const CostModel& cost, Decisions& decisions)
      : regions_(regions), cost_(cost), decisions_(decisions), readers_(regions.tensors.size()) {
    writers_.resize(regions.tensors.size(), -1);
    for (const auto& [id, region] : regions.list) enter(id, region);
  }

  void run() {
    for (auto next = regions_.list.begin(); next != regions_.list.end();) {
      for (std::optional<int> id = (next++)->first; id;) id = join_with_best(*id);
    }
  }

 private:
  double elements(int t) const { return typical_elements(regions_.tensors[t]); }

  bool is_plain(const Region& region) const {
    const int t = region.tensors[0];
    return !regions_.tensors[t].constant && !regions_.scattered[t] && !region.external &&
           !is_copy(region) && !region.store()->has_scans;
  }

  bool replaces_state(const Region& region) const {
    return std::ranges::any_of(region.writes(), [&](int t) { return regions_.replaced[t] >= 0; });
  }

  /// The nearest earlier regions that write or read one of this region's large operands.
  std::set<int> neighbours(int id) const {
    constexpr int nearest = 3;
    const Region& region = regions_.list.at(id);
    std::set<int> found;
    for (const int t : region.reads()) {
      if (elements(t) < elements(region.tensors[0])) continue;
      if (writers_[t] >= 0) found.insert(writers_[t]);
      auto reader = readers_[t].find(id);
      for (int count = 0; count < nearest && reader != readers_[t].begin(); count++)
        found.insert(*--reader);
    }
    return found;
  }

  /// Where in the order the joined kernel can run: at `late`, at `early`, or at neither. The move
  /// must not stop another region from running in place.
  std::optional<int> common_place(int early, int late) const {
    const Region &first = regions_.list.at(early), &second = regions_.list.at(late);
    const auto between = [&](int t, const auto& matters) {
      return std::any_of(readers_[t].upper_bound(early), readers_[t].lower_bound(late), matters);
    };
    const auto is_needed = [&](int t) { return between(t, [](int) { return true; }); };
    const auto is_overwritten = [&](int t) {
      return between(t, [&](int id) {
        return std::ranges::any_of(regions_.list.at(id).writes(), [&](int next) {
          return regions_.replaced[next] == t || regions_.scattered[next];
        });
      });
    };
    if (std::ranges::none_of(first.writes(), is_needed) &&
        std::ranges::none_of(first.reads(), is_overwritten))
      return late;
    const bool is_ready =
        std::ranges::all_of(second.reads(), [&](int t) { return writers_[t] <= early; });
    return is_ready && !replaces_state(second) ? std::optional(early) : std::nullopt;
  }

  /// Joins region `late` with the neighbour that gains most. Returns the joined region's id, if
  /// any.
  std::optional<int> join_with_best(int late) {
    const Region second = regions_.list.at(late);
    if (!is_plain(second)) return std::nullopt;
    struct {
      double gain = 0;
      int early = 0, place = 0;
      Region region;
    } best;
    for (const int early : neighbours(late)) {
      const Region& first = regions_.list.at(early);
      const std::optional<int> place = is_plain(first) ? common_place(early, late) : std::nullopt;
      const bool has_folds = first.kernel->root->height + second.kernel->root->height > 0;
      // State is overwritten in place only by a kernel without folds.
      if (!place || (has_folds && (replaces_state(first) || replaces_state(second)))) continue;
      // The joined kernel takes the axes of the region with the larger result, or of the second
      // region if that reads the first one's results.
      const bool follows =
          std::ranges::any_of(second.reads(), [&](int t) { return writers_[t] == early; });
      const bool hosts = elements(first.tensors[0]) > elements(second.tensors[0]) && !follows;
      const Region both = hosts ? joined(late, early) : joined(early, late);
      if (!both.kernel) continue;
      const double apart = cost_(*first.kernel) + cost_(*second.kernel);
      // Independent reductions share a launch anyway, and so start and wait for memory together.
      constexpr double starting_seconds = 4e-6;
      const double gain =
          apart - cost_(*both.kernel) - (has_folds && !follows ? starting_seconds : 0);
      const bool gains = !decisions_.stores_all && gain > 0;
      const Hash name = hash_of(first.kernel->hash, second.kernel->hash);
      if (decisions_.decide(name, gains, apart) && (!best.region.kernel || gain > best.gain) &&
          std::isfinite(cost_(*both.kernel)))
        best = {gain, early, *place, both};
    }
    if (!best.region.kernel) return std::nullopt;
    remove(best.early);
    remove(late);
    enter(best.place, regions_.list[best.place] = best.region);
    return best.place;
  }

  /// The two regions as one, with no kernel if they cannot be joined. Memoised by their structure.
  Region joined(int guest, int host) {
    constexpr size_t most_stores = 4, most_params = 32;
    const Region &first = regions_.list.at(guest), &second = regions_.list.at(host);
    std::vector<int> tensors = second.tensors;
    std::vector<int> numbers;
    std::set<int> unneeded;
    Hash key = hash_of(first.kernel->hash, second.kernel->hash);
    for (const int t : first.tensors) {
      const auto number = static_cast<int>(std::ranges::find(tensors, t) - tensors.begin());
      if (number == std::ssize(tensors)) tensors.push_back(t);
      if (writers_[t] == guest && !regions_.pinned[t] && readers_[t] == std::set{host})
        unneeded.insert(number);
      key = hash_of(key, numbers.emplace_back(number), unneeded.size());
    }
    const auto [entry, is_new] = joined_.try_emplace(key);
    Region& known = entry->second;
    const size_t kept = first.writes().size() - unneeded.size();
    // At least one of the guest's results must stay stored: `fuse` has already decided against
    // inlining it.
    if (is_new && kept > 0 && kept + second.writes().size() <= most_stores &&
        tensors.size() <= most_params) {
      const Term own = renumber_params(first.kernel->root, numbers);
      if (const Term both =
              on_common_axes(own, second.kernel->root, first.kernel->params[0].shape)) {
        std::vector<Term> stores = both->operands;
        std::erase_if(stores, [&](const Term& store) { return unneeded.contains(store->id); });
        known = make_region(group(stores), regions_.tensors, tensors,
                            stricter(first.kernel->operands, second.kernel->operands));
      }
    }
    return known.on(tensors);
  }

  void enter(int id, const Region& region) {
    for (const int t : region.reads()) readers_[t].insert(id);
    for (const int t : region.writes()) writers_[t] = id;
  }

  void remove(int id) {
    for (const int t : regions_.list.at(id).reads()) readers_[t].erase(id);
    regions_.list.erase(id);
  }

  Regions& regions_;
  const CostModel& cost_;
  Decisions& decisions_;
  std::vector<std::set<int>> readers_;  ///< By tensor: the regions that read it.
  std::vector<int> writers_;            ///< By tensor: the last region that writes it, or -1.
  std::unordered_map<Hash, Region> joined_;
};

}  // namespace

void join_regions(Regions& regions, const CostModel& cost, Decisions& decisions) {
  Joiner(regions, cost, decisions).run();
}

}  // namespace snell
