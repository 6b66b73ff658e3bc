// Rematerialisation, to keep to a memory limit. A tensor that is live but unused at the peak of
// memory use is freed after its last use before the peak, and recomputed for its next use.
#include <algorithm>
#include <set>

#include "plan/region.hpp"

namespace snell {
namespace {

class Remaker {
 public:
  Remaker(std::vector<Region>& order, std::vector<Room>& rooms, const CostModel& cost)
      : order_(order), rooms_(rooms), cost_(cost) {}

  /// Recomputes one tensor. Returns false if the peak is within the limit, or if nothing would
  /// lower it.
  bool lower_peak(double limit) {
    if (survey() <= limit) return false;
    Recipe best;
    double most = 0;
    for (int t = 0; t < std::ssize(rooms_); t++) {
      const std::vector<int>& uses = uses_[t];
      const auto next = std::ranges::lower_bound(uses, peak_);
      if (rooms_[t].bytes == 0 || next == uses.begin() || next == uses.end() || *next == peak_)
        continue;
      Recipe recipe{t, *next};
      if (!add_maker(recipe, t)) continue;
      double seconds = 0;
      for (const int at : recipe.makers) seconds += cost_(*order_[at].kernel);
      if (rooms_[t].bytes / seconds <= most) continue;
      most = rooms_[t].bytes / seconds;
      best = std::move(recipe);
    }
    if (most > 0) follow(best);
    return most > 0;
  }

 private:
  struct Recipe {
    int tensor = 0, place = 0;
    std::set<int> makers;  ///< The regions to run again, by position in the order.
  };

  /// Finds each tensor's uses and the peak of memory use. Returns the bytes at the peak.
  double survey() {
    uses_.assign(rooms_.size(), {});
    writes_.assign(rooms_.size(), {});
    for (int at = 0; at < std::ssize(order_); at++) {
      for (const int t : order_[at].tensors) uses_[t].push_back(at);
      for (const int t : order_[at].writes()) writes_[t].push_back(at);
    }
    std::vector<double> change(order_.size() + 1);
    for (size_t t = 0; t < rooms_.size(); t++) {
      if (uses_[t].empty()) continue;
      change[uses_[t].front()] += rooms_[t].bytes;
      change[uses_[t].back() + 1] -= rooms_[t].bytes;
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
  bool add_maker(Recipe& recipe, int t) const {
    constexpr size_t longest = 16;
    if (!rooms_[t].repeatable || writes_[t].size() != 1 || recipe.makers.size() == longest)
      return false;
    const int at = writes_[t][0];
    if (!recipe.makers.insert(at).second) return true;
    return std::ranges::all_of(order_[at].reads(), [&](int operand) {
      const auto overwrites = [&](int writer) { return writer >= at && writer < recipe.place; };
      if (std::ranges::any_of(writes_[operand], overwrites)) return false;
      return is_kept(operand) || add_maker(recipe, operand);
    });
  }

  bool is_kept(int t) const { return rooms_[t].bytes == 0 || uses_[t].back() >= peak_; }

  void follow(const Recipe& recipe) {
    std::map<int, int> again;
    std::vector<Region> repeated;
    for (const int at : recipe.makers) {
      for (const int t : order_[at].writes()) {
        again[t] = static_cast<int>(rooms_.size());
        rooms_.push_back({rooms_[t].param, typical_bytes(rooms_[t].param), rooms_[t].repeatable});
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
    std::vector<bool> read(rooms_.size());
    for (size_t at = order_.size(); at-- > 0;) {
      const auto matters = [&](int t) { return read[t] || rooms_[t].bytes == 0; };
      if (!order_[at].external && std::ranges::none_of(order_[at].writes(), matters)) {
        order_.erase(order_.begin() + static_cast<ptrdiff_t>(at));
        continue;
      }
      for (const int t : order_[at].reads()) read[t] = true;
    }
  }

  std::vector<Region>& order_;
  std::vector<Room>& rooms_;
  const CostModel& cost_;
  std::vector<std::vector<int>> uses_, writes_;  ///< By tensor: positions in the order.
  int peak_ = 0;
};

}  // namespace

void keep_within(double limit, std::vector<Region>& order, std::vector<Room>& rooms,
                 const CostModel& cost) {
  Remaker remaker(order, rooms, cost);
  // Each round moves the peak or lowers it, but may raise a later one.
  for (size_t rounds = 2 * order.size(); rounds > 0 && remaker.lower_peak(limit);) rounds--;
}

}  // namespace snell
