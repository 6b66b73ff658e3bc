// How often a kind of guess has been right of late.
#pragma once

namespace snell::models {

class Odds {
 public:
  /// `prior` counts as a few guesses, and is never forgotten.
  explicit Odds(double prior) : prior_(prior) {}

  double chance() const { return (hits_ + prior_weight * prior_) / (tries_ + prior_weight); }
  void record(bool was_right) {
    fade();
    hits_ += was_right ? 1 : 0;
    tries_ += 1;
  }
  /// Lets a step pass without a guess.
  void fade() {
    hits_ *= kept_share;
    tries_ *= kept_share;
  }

 private:
  static constexpr double prior_weight = 3, kept_share = 0.97;

  double prior_;
  double hits_ = 0, tries_ = 0;
};

}  // namespace snell::models
