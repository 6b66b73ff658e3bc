#include "search/stored.hpp"

#include <cmath>
#include <thread>

#include "runtime/binaries.hpp"
#include "search/examiner.hpp"
#include "search/workshop.hpp"

namespace snell {
namespace {

/// A stored result that has not been checked on this machine in the form that it has now.
struct Claim {
  const Step* step;
  Selection selection;
  double claimed_seconds;
  bool is_imported;
};

class ClaimChecker {
 public:
  ClaimChecker(const Plan& plan, Space& space, Results& results, Backend& backend)
      : plan_(plan), space_(space), results_(results), backend_(backend), runner_(backend) {
    for (const Slot& slot : plan.slots)
      constants_.push_back(
          slot.kind == Slot::Kind::Constant && slot.data.bytes() > 0 ? slot.data.data() : nullptr);
  }

  /// Puts the claims that hold into `winners`, and removes those that do not from the results.
  void check(std::vector<Claim>& claims, Selections& winners) {
    Workshop workshop(backend_);
    for (const Claim& claim : claims) workshop.order(claim.selection.draft);
    while (workshop.attend()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    for (Claim& claim : claims) {
      const Step& step = *claim.step;
      claim.selection.binaries =
          workshop.binaries(claim.selection.draft).value_or(std::vector<std::string>());
      Examiner examiner(
          space_, step,
          make_setup(plan_, step, plan_.signature.typical_symbols(), backend_, constants_), runner_,
          [] {});
      const auto own = winners.find(step.hash);
      if (holds(claim, examiner, own == winners.end() ? nullptr : &own->second))
        accept(claim, winners);
      runner_.forget_setup();
    }
  }

 private:
  bool holds(Claim& claim, Examiner& examiner, const Selection* own) {
    const Step& step = *claim.step;
    try {
      const double seconds = measure(examiner, claim.selection);
      examiner.check_on_hard_data(claim.selection);
      // A streaming kernel is chosen on the whole program's time, which its own does not show.
      const bool is_doubtful = !claim.selection.draft.has_stream &&
                               (own != nullptr || seconds > 2 * claim.claimed_seconds);
      if (!is_doubtful || seconds < contending * rival_seconds(step, examiner, own)) return true;
    } catch (const Error& error) {
      warn(fmt::format("the {} schedule for kernel {} is not used: {}",
                       claim.is_imported ? "imported" : "stored", hex(step.hash), error.what()));
      // If nothing can be measured just now, the fault is not the claim's.
      const bool deviates = dynamic_cast<const Deviation*>(&error) != nullptr;
      if (!deviates && std::isinf(rival_seconds(step, examiner, own))) return false;
    }
    results_.remove(space_.key(step), claim.is_imported);
    return false;
  }

  static double measure(Examiner& examiner, Selection& selection) {
    examiner.measure(selection, INFINITY, INT32_MAX, 30);
    return selection.result.value_or(Result()).seconds;
  }

  /// Of what would run in the claim's place. Infinite if that fails.
  double rival_seconds(const Step& step, Examiner& examiner, const Selection* own) {
    Selection rival{own ? own->candidate : space_.first(step)};
    rival.draft = space_.draft(step, rival.candidate);
    std::vector<std::string> sources;
    for (const Source& launch : rival.draft.launches) sources.push_back(launch.text);
    try {
      rival.binaries = get_binaries(backend_, sources);
      return measure(examiner, rival);
    } catch (const Error&) {
      return INFINITY;
    }
  }

  void accept(Claim& claim, Selections& winners) {
    Selection& winner = winners[claim.step->hash] = std::move(claim.selection);
    for (size_t i = 0; i < winner.binaries.size(); i++)
      keep_binary(backend_, winner.draft.launches[i].text, winner.binaries[i]);
    const Result result = winner.result.value_or(Result());
    results_.save(space_.key(*claim.step), {result}, result);
    if (claim.is_imported) results_.remove(space_.key(*claim.step), true);
  }

  const Plan& plan_;
  Space& space_;
  Results& results_;
  Backend& backend_;
  std::vector<void*> constants_;  ///< By slot: its address, if it is a constant.
  Worker runner_;
};

}  // namespace

Selections stored_winners(const Plan& plan, Space& space, Results& results, Backend& backend,
                          const std::map<std::string, std::string>& pinned) {
  Selections winners;
  std::vector<Claim> claims;
  std::set<Hash> seen;
  for (const Step& step : plan.steps) {
    if (!seen.insert(step.hash).second || pinned.contains(hex(step.hash))) continue;
    for (const auto& [result, is_imported] : results.winners(space.key(step))) {
      const std::optional<Candidate> candidate = space.parse(step, result.candidate);
      if (!candidate) continue;
      Selection selection{*candidate, space.draft(step, *candidate), {}, result};
      if (!is_imported && result.source == code_hash(selection.draft, space.target())) {
        winners[step.hash] = std::move(selection);
      } else {
        claims.push_back({&step, std::move(selection), result.seconds, is_imported});
      }
    }
  }
  if (claims.empty()) return winners;
  std::string obstacle = backend.obstacle(backend.instruction_set());
  if (obstacle.empty() && find_worker().empty()) obstacle = "snell-worker was not found";
  if (obstacle.empty()) {
    ClaimChecker(plan, space, results, backend).check(claims, winners);
  } else {
    warn(fmt::format("{} stored schedules are not used, since they cannot be checked: {}",
                     claims.size(), obstacle));
  }
  return winners;
}

}  // namespace snell
