// Reuses the winners of earlier searches, after checking those that may not be valid here.
#include <thread>

#include "runtime/binaries.hpp"
#include "search/compiler_pool.hpp"
#include "search/tester.hpp"

namespace snell {
namespace {

/// A stored winner that was imported, or whose generated code has changed since it was checked.
struct Unverified {
  const Step* step;
  Selection selection;
  bool is_imported;
};

/// Builds and times a candidate. Infinite if that fails.
double seconds_of(const Candidate& candidate, const Step& step, Tester& tester, Space& space,
                  Backend& backend) {
  Selection selection{candidate, space.draft(step, candidate)};
  std::vector<std::string> sources;
  for (const Source& launch : selection.draft.launches) sources.push_back(launch.text);
  try {
    selection.binaries = get_binaries(backend, sources);
    tester.measure(selection);
    return selection.seconds();
  } catch (const Error&) {
    return INFINITY;
  }
}

/// Checks and times a stored winner. If it is correct and fast enough, it joins `winners` and is
/// stored as this machine's own. Otherwise it is removed from the results.
void verify(Unverified& stored, Tester& tester, Space& space, Results& results, Backend& backend,
            Selections& winners) {
  const Step& step = *stored.step;
  Selection& selection = stored.selection;
  const auto own = winners.find(step.hash);
  // What would run in its place: this machine's own winner, or else the cost model's choice.
  const auto fallback_seconds = [&] {
    const Candidate fallback = own == winners.end() ? space.first(step) : own->second.candidate;
    return seconds_of(fallback, step, tester, space, backend);
  };
  try {
    const double stored_seconds = selection.seconds();
    tester.measure(selection);
    tester.check_on_hard_data(selection);
    // A streaming kernel was chosen on whole-program timing, so its time alone is no reason to drop
    // it. A winner of this machine's is here because its code has changed, perhaps into another
    // form.
    const bool may_be_slower =
        !selection.draft.has_stream &&
        (own != winners.end() || !stored.is_imported || selection.seconds() > 2 * stored_seconds);
    if (may_be_slower && selection.seconds() >= near_best * fallback_seconds())
      return results.remove(space.key(step), stored.is_imported);
  } catch (const Error& error) {
    warn(fmt::format("the {} schedule for kernel {} is not used: {}",
                     stored.is_imported ? "imported" : "stored", hex(step.hash), error.what()));
    // If the fallback cannot be measured either, the machine is at fault, so the result is kept.
    if (dynamic_cast<const Deviation*>(&error) || !std::isinf(fallback_seconds()))
      results.remove(space.key(step), stored.is_imported);
    return;
  }
  for (size_t i = 0; i < selection.binaries.size(); i++)
    keep_binary(backend, selection.draft.launches[i].text, selection.binaries[i]);
  results.save(space.key(step), {selection.result.value()}, selection.result.value());
  if (stored.is_imported) results.remove(space.key(step), true);
  winners[step.hash] = std::move(selection);
}

}  // namespace

Selections stored_winners(const Plan& plan, Space& space, Results& results, Backend& backend,
                          const std::map<std::string, std::string>& pinned) {
  Selections winners;
  std::vector<Unverified> unverified;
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
        unverified.push_back({&step, std::move(selection), is_imported});
      }
    }
  }
  if (unverified.empty()) return winners;
  std::string obstacle = backend.obstacle(backend.instruction_set());
  if (obstacle.empty() && find_worker().empty()) obstacle = "snell-worker was not found";
  if (!obstacle.empty()) {
    warn(fmt::format("{} stored schedules are not used, since they cannot be checked: {}",
                     unverified.size(), obstacle));
    return winners;
  }

  CompilerPool compilers(backend);
  for (const Unverified& stored : unverified) compilers.submit(stored.selection.draft);
  while (compilers.poll()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  // No run has happened yet, so only the constants have data to copy.
  std::vector<void*> addresses;
  for (const Slot& slot : plan.slots)
    addresses.push_back(
        slot.kind == Slot::Kind::Constant && slot.data.bytes() > 0 ? slot.data.data() : nullptr);
  Worker runner(backend);
  for (Unverified& stored : unverified) {
    stored.selection.binaries = compilers.binaries(stored.selection.draft).value();
    Setup setup =
        make_setup(plan, *stored.step, plan.signature.typical_symbols(), backend, addresses);
    Tester tester(space, *stored.step, std::move(setup), runner, [] {});
    verify(stored, tester, space, results, backend, winners);
    runner.forget_setup();
  }
  return winners;
}

}  // namespace snell
