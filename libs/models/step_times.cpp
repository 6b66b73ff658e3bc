#include "step_times.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "engine.hpp"
#include "snell/cache.hpp"

namespace snell::models {
namespace {

/// Every row is in page 0, which belongs to no sequence. Their tokens differ, as do then the
/// experts that they read.
double time_step(Engine& engine, int64_t rows, int64_t position) {
  const std::vector<int32_t> pages(position / engine.page_size() + 1);
  std::vector<int32_t> tokens(rows);
  std::vector<Cursor> cursors;
  for (int64_t row = 0; row < rows; row++) {
    tokens[row] = static_cast<int32_t>(engine.model().config.vocabulary * row / (2 * rows));
    cursors.push_back({std::span(tokens).subspan(row), position, pages});
  }
  const auto start = std::chrono::steady_clock::now();
  engine.decode(cursors).clamped();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The sizes take turns, and each keeps its best, so that other work on the machine sways none.
StepTimes measure(Engine& engine) {
  constexpr int least_rounds = 3, most_rounds = 20;
  constexpr double enough_seconds = 0.5;
  const int64_t far = std::min<int64_t>(engine.model().context - 1, 2048);
  const int64_t far_rows = *std::prev(std::ranges::upper_bound(engine.sizes(), most_drafts + 1));
  StepTimes times;
  double far_seconds = INFINITY, spent = 0;
  const auto improve = [&](double& best, int64_t rows, int64_t position) {
    const double seconds = time_step(engine, rows, position);
    best = std::min(best, seconds);
    spent += seconds;
  };
  for (int round = 0; round < least_rounds || (round < most_rounds && spent < enough_seconds);
       round++) {
    for (const int64_t size : engine.sizes())
      improve(times.by_size.try_emplace(size, INFINITY).first->second, size, 0);
    improve(far_seconds, far_rows, far);
  }
  times.per_cached_token = std::max(far_seconds - times.by_size.at(far_rows), 0.0) /
                           static_cast<double>(far_rows * (far + 1));
  return times;
}

}  // namespace

StepTimes find_step_times(Engine& engine) {
  // Checking slows every kernel down.
  const char* checks = std::getenv("SNELL_CHECK");
  const std::string subject =
      fmt::format("step times {} {}", checks ? checks : "", engine.decode_fingerprint());
  StepTimes times;
  std::istringstream kept(cache::find(subject).value_or(""));
  kept >> times.per_cached_token;
  for (const int64_t size : engine.sizes()) kept >> times.by_size[size];
  if (kept) return times;

  times = measure(engine);
  std::string text = fmt::format("{}", times.per_cached_token);
  for (const auto& [size, seconds] : times.by_size) text += fmt::format(" {}", seconds);
  cache::keep(subject, text);
  return times;
}

bool StepChoice::has_drafts() const {
  return std::ranges::any_of(drafts, [](int count) { return count > 0; });
}

StepChoice choose_step(std::span<const Bid> bids, const StepTimes& times,
                       double seconds_per_draft) {
  // The times and the chances are not exact, and a step with drafts must wait for the host.
  constexpr double clear_gain = 1.05;
  const auto plain = [&](int64_t count) {
    double cached = 0;
    for (const Bid& bid : bids.first(count)) cached += static_cast<double>(bid.cached);
    return std::pair(StepChoice{std::vector<int>(count), count / times.seconds(count, cached)},
                     cached);
  };
  int64_t rows = std::ssize(bids);
  auto [choice, cached] = plain(rows);
  StepChoice best = choice;
  double to_beat = clear_gain * best.tokens_per_second;
  const auto consider = [&](const StepChoice& other) {
    if (other.tokens_per_second > to_beat) to_beat = (best = other).tokens_per_second;
  };
  if (!times.by_size.contains(rows))
    consider(plain(std::prev(times.by_size.lower_bound(rows))->first).first);

  std::multimap<double, size_t, std::greater<>> offers;
  for (size_t i = 0; i < bids.size(); i++) {
    for (const double chance : bids[i].chances) offers.emplace(chance, i);
  }
  auto tokens = static_cast<double>(rows);
  int deepest = 0;
  for (const auto& [chance, i] : offers) {
    if (++rows > times.by_size.rbegin()->first) break;
    tokens += chance;
    cached += static_cast<double>(bids[i].cached);
    deepest = std::max(deepest, ++choice.drafts[i]);
    // Catching up with the tokens that were not drafted takes about one step more.
    const double drafting = (deepest + 1) * seconds_per_draft;
    choice.tokens_per_second = tokens / (times.seconds(rows, cached) + drafting);
    consider(choice);
  }
  return best;
}

}  // namespace snell::models
