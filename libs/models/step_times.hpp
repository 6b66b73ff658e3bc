// How long a step of decode takes, and which rows it is best to fill it with.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace snell::models {

class Engine;

struct StepTimes {
  std::map<int64_t, double> by_size;  ///< Seconds, with nothing in the KV cache.
  double per_cached_token = 0;        ///< That a row attends to.

  /// `cached` is the total for all the rows.
  double seconds(int64_t rows, double cached) const {
    return by_size.lower_bound(rows)->second + per_cached_token * cached;
  }
};

/// Measures them once, and keeps them in the cache. The sizes' programs round differently, so new
/// times on every run could give one seed several answers.
StepTimes find_step_times(Engine& engine);

/// What a sequence offers to a step.
struct Bid {
  int64_t cached = 0;           ///< Its tokens in the KV cache.
  std::vector<double> chances;  ///< For each token that it could draft: that it will be accepted.
};

struct StepChoice {
  /// How many tokens each sequence drafts. Sequences past the end of this list sit the step out.
  std::vector<int> drafts;
  double tokens_per_second = 0;

  bool has_drafts() const;
};

/// The rows that give the most tokens a second. That is one for each sequence, unless it is clearly
/// better to add drafts, or to leave a few sequences out and so save padding. Drafting one more
/// token for all of them takes `seconds_per_draft`.
StepChoice choose_step(std::span<const Bid> bids, const StepTimes& times,
                       double seconds_per_draft = 0);

}  // namespace snell::models
