// Rematerialisation, to keep to a memory limit. A tensor that is live but unused at the peak of
// memory use is freed after its last use before the peak, and recomputed for its next use.
#include <algorithm>
#include <set>

#include "plan/plan.hpp"

namespace snell {
namespace {

class Rematerialiser {
 public:
  Rematerialiser(std::vector<Region>& order, std::vector<Slot>& slots, std::set<int> exact,
                 const CostModel& cost)
      : order_(order), slots_(slots), exact_(std::move(exact)), cost_(cost) {
    for (const Slot& slot : slots)
      bytes_.push_back(slot.kind == Slot::Kind::Scratch ? typical_bytes(slot.param) : 0);
  }

  /// Recomputes one tensor. Returns false if the peak is within the limit, or if nothing would
  /// lower it.
  bool lower_peak(double limit) {
    if (find_peak() <= limit) return false;
    Recipe best;
    double most = 0;
    for (int t = 0; t < std::ssize(slots_); t++) {
      const std::vector<int>& uses = uses_[t];
      const auto next = std::ranges::lower_bound(uses, peak_);
      if (bytes_[t] == 0 || next == uses.begin() || next == uses.end() || *next == peak_) continue;
      Recipe recipe{t, *next};
      if (!add_producer(recipe, t)) continue;
      double seconds = 0;
      for (const int at : recipe.producers) seconds += cost_(*order_[at].kernel);
      if (bytes_[t] / seconds <= most) continue;
      most = bytes_[t] / seconds;
      best = std::move(recipe);
    }
    if (most > 0) recompute(best);
    return most > 0;
  }

 private:
  /// How to recompute `tensor` just before position `place` in the order.
  struct Recipe {
    int tensor = 0, place = 0;
    std::set<int> producers;  ///< The regions to run again, by position in the order.
  };

  /// Finds each tensor's uses and the peak of memory use. Returns the bytes at the peak.
  double find_peak() {
    uses_.assign(slots_.size(), {});
    writes_.assign(slots_.size(), {});
    for (int at = 0; at < std::ssize(order_); at++) {
      for (const int t : order_[at].tensors) uses_[t].push_back(at);
      for (const int t : order_[at].writes()) writes_[t].push_back(at);
    }
    std::vector<double> change(order_.size() + 1);
    for (size_t t = 0; t < slots_.size(); t++) {
      if (uses_[t].empty()) continue;
      change[uses_[t].front()] += bytes_[t];
      change[uses_[t].back() + 1] -= bytes_[t];
    }
    double alive = 0;
    double most = 0;
    for (int at = 0; at < std::ssize(order_); at++) {
      if ((alive += change[at]) > most) std::tie(most, peak_) = std::pair(alive, at);
    }
    return most;
  }

  /// Adds the region that writes `t` to the recipe, and likewise for each of its operands that is
  /// dead at the peak. Returns false if `t` cannot be recomputed.
  bool add_producer(Recipe& recipe, int t) const {
    constexpr size_t longest = 16;
    if (!is_repeatable(t) || writes_[t].size() != 1 || recipe.producers.size() == longest)
      return false;
    const int at = writes_[t][0];
    if (!recipe.producers.insert(at).second) return true;
    return std::ranges::all_of(order_[at].reads(), [&](int operand) {
      const auto overwrites = [&](int writer) { return writer >= at && writer < recipe.place; };
      if (std::ranges::any_of(writes_[operand], overwrites)) return false;
      return is_kept(operand) || add_producer(recipe, operand);
    });
  }

  bool is_repeatable(int t) const {
    return slots_[t].kind == Slot::Kind::Scratch && !exact_.contains(t);
  }
  bool is_kept(int t) const { return bytes_[t] == 0 || uses_[t].back() >= peak_; }

  void recompute(const Recipe& recipe) {
    std::map<int, int> again;
    std::vector<Region> repeated;
    for (const int at : recipe.producers) {
      for (const int t : order_[at].writes()) {
        again[t] = static_cast<int>(slots_.size());
        if (!is_repeatable(t)) exact_.insert(again[t]);
        bytes_.push_back(typical_bytes(slots_[t].param));
        slots_.push_back({Slot::Kind::Scratch, slots_[t].param});
      }
      for (int& t : repeated.emplace_back(order_[at]).tensors) t = again.contains(t) ? again[t] : t;
    }
    for (Region& region : std::span(order_).subspan(recipe.place))
      std::ranges::replace(region.tensors, recipe.tensor, again.at(recipe.tensor));
    order_.insert(order_.begin() + recipe.place, repeated.begin(), repeated.end());
    drop_unread();
  }

  /// Removes the regions whose results are no longer read, now that their readers use recomputed
  /// ones.
  void drop_unread() {
    std::vector<bool> read(slots_.size());
    for (size_t at = order_.size(); at-- > 0;) {
      const auto matters = [&](int t) { return read[t] || bytes_[t] == 0; };
      if (!order_[at].external && std::ranges::none_of(order_[at].writes(), matters)) {
        order_.erase(order_.begin() + static_cast<ptrdiff_t>(at));
        continue;
      }
      for (const int t : order_[at].reads()) read[t] = true;
    }
  }

  std::vector<Region>& order_;
  std::vector<Slot>& slots_;
  std::set<int> exact_;
  const CostModel& cost_;
  std::vector<std::vector<int>> uses_, writes_;  ///< By tensor: positions in the order.
  std::vector<double> bytes_;  ///< By tensor: its size in the arena; 0 if it lives elsewhere.
  int peak_ = 0;
};

}  // namespace

void keep_within(double limit, std::vector<Region>& order, std::vector<Slot>& slots,
                 std::set<int> exact, const CostModel& cost) {
  Rematerialiser rematerialiser(order, slots, std::move(exact), cost);
  // Each round moves the peak or lowers it, but may raise a later one.
  for (size_t rounds = 2 * order.size(); rounds > 0 && rematerialiser.lower_peak(limit);) rounds--;
}

}  // namespace snell
